"""The arithmetic of shards, and the search for units."""

from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard.layout.splits import Alignment, Node, Weight, lay_out, search

MB = 1 << 20


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=8), st.integers(1, 9))
def test_each_element_has_exactly_one_owner(numels, shards):
    splits = lay_out(numels, shards, Alignment())
    for split, following in zip(
        splits, [*(split.offset for split in splits[1:]), splits[0].length * shards], strict=True
    ):
        assert split.offset + split.numel <= following
        spans = [(position, *split.span(position)) for position in range(shards)]
        assert [at for _, start, stop in spans for at in range(start, stop)] == list(range(split.numel))
        assert list(split.owners(0, split.numel)) == [span for span in spans if span[1] < span[2]]


def layers(sizes):
    root = Node("", [], [Node(str(index), [index]) for index in range(len(sizes))])
    return search(root, [Weight(size, "same") for size in sizes], MB)[1]


def test_many_small_layers_share_buckets():
    buckets = layers([MB // 8] * 4000)
    assert 20 <= len(buckets) <= 130
    assert [index for bucket in buckets for index in bucket] == list(range(4000))


def test_a_bias_stays_beside_its_large_weight():
    assert layers([64 * MB, 4096] * 3) == [[0, 1], [2, 3], [4, 5]]
