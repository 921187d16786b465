from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard.engine.forecast import Entry, History, covering, with_prefetching


def entries(*numbers):
    return [Entry(1, abs(number), is_gather=number > 0) for number in numbers]


def forecast_after(*traces):
    history = History()
    for trace in traces:
        history.add(entries(*trace))
    return [entry.number for entry in history.forecast()]


def test_a_forecast_repeats_what_repeats_and_otherwise_covers_all():
    assert forecast_after() == []
    assert forecast_after([1, 9, 2], [1, 2]) == [1, 2]
    assert forecast_after(*[[1], [1, 2]] * 3) == [1]
    assert forecast_after([1], [1, 3], [1, 2, 3], [1, 3, 4]) == [1, 2, 3, 4]


TRACES = st.lists(st.integers(-3, 5).filter(bool), max_size=8, unique=True).map(lambda numbers: entries(*numbers))


@settings(derandomize=True)
@given(TRACES, TRACES)
def test_a_cover_has_each_ranks_gathers_in_its_order_and_each_reduction_once(ours, theirs):
    merged = covering(ours, theirs)
    for trace in (ours, theirs):
        rest = iter(merged)
        assert all(entry in rest for entry in trace if entry.is_gather)
        assert all(merged.count(entry) == 1 for entry in trace if not entry.is_gather)


def test_a_reduction_follows_the_gather_that_is_launched_ahead_of_it():
    trace = entries(3, -1, 2, -2, 1, -3)
    assert with_prefetching(trace, lambda _: 10, lookahead=7) == entries(3, 2, -1, 1, -2, -3)
    assert with_prefetching(trace, lambda _: 10, lookahead=0) == trace
