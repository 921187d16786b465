"""A sample of the tests follows from its seed, and loses none for good."""

from typing import NamedTuple

from support import sampling


class Item(NamedTuple):
    nodeid: str


ITEMS = [Item("a.py::alone"), *(Item(f"a.py::matrix[{case}]") for case in range(12))]


def test_every_function_keeps_a_case_and_other_seeds_reach_the_rest(monkeypatch):
    seen = set()
    for seed in range(30):
        monkeypatch.setenv("ZEROSHARD_TEST_SEED", str(seed))
        kept = sampling.some_cases(ITEMS, 0.25)
        assert kept[0] == ITEMS[0] and len(kept) == 1 + 3 and kept == sampling.some_cases(ITEMS, 0.25)
        seen.update(kept)
    assert seen == set(ITEMS)


def test_the_whole_share_is_every_test_in_order():
    assert sampling.some_tests(ITEMS, 1.0) == sampling.some_cases(ITEMS, 1.0) == ITEMS
    assert len(sampling.some_tests(ITEMS, 0.5)) == 7
