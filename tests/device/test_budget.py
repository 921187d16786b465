"""A budget on a card of limited memory: it fits wherever any setting does, and is about as fast as the best."""

import contextlib
import functools
import gc
import io
import itertools
import traceback
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support.models import Block, LanguageModel, adamw, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import zeroshard
from zeroshard.memory import meter

pytestmark = pytest.mark.ranks(2)
PLACEMENTS = [
    {"stage": 2},
    {"stage": 3},
    {"stage": 2, "offload_optimizer": "cpu"},
    {"stage": 3, "offload_optimizer": "cpu"},
    {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"},
]
HOSTS_ADAM = 1e9  # parameters a second, for one rank's share of a server's cores
SETTINGS = [placement | {"recompute": how} for placement in PLACEMENTS for how in (False, True, "offload")]


class Model(nn.Module):
    def __init__(self, width=64, depth=8, vocabulary=64):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def in_use_without_a_model():
    gc.collect()
    zeroshard.prepare(nn.Linear(1, 1), device="sim")  # an agreement, which frees the models of earlier tests
    gc.collect()  # for shards that only that agreement has let go
    return torch.accelerator.memory_allocated()


@contextlib.contextmanager
def card_of(nbytes):
    _, capacity = torch.accelerator.get_memory_info()
    simdevice.set_capacity(in_use_without_a_model() + int(nbytes))
    try:
        yield
    finally:
        simdevice.set_capacity(capacity)


def stepper(sizes=(), passes=1, make_optimizer=torch.optim.AdamW, **options):
    """Return the model, and a function that makes a step on so many tokens a pass."""
    model = Model(*sizes)
    model, optimizer = zeroshard.prepare(model, make_optimizer(model.parameters()), device="sim", **options)

    def step(tokens):
        for _ in range(passes):
            batch = torch.zeros(tokens, dtype=torch.long, device="sim")
            optimizer.backward(F.cross_entropy(model(batch), batch))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def fourth_step(tokens, *args, **options):
    """Its peak is that of all four, and its seconds include an update on the host, which the clock leaves out."""
    model, step = stepper(*args, **options)
    with simdevice.counting() as earlier:
        for _ in range(3):
            step(tokens)
        torch.accelerator.synchronize()
    with simdevice.counting() as counts:
        step(tokens)
        torch.accelerator.synchronize()
    counts.peak_bytes = max(counts.peak_bytes, earlier.peak_bytes)
    counts.seconds += zeroshard.memory_report(model).bytes["optimizer"]["cpu"] / 8 / HOSTS_ADAM
    return counts


def peak_and_seconds(tokens, *args, **options):
    start = in_use_without_a_model()
    counts = fourth_step(tokens, *args, **options)
    dist.all_reduce(found := torch.tensor([counts.peak_bytes - start, counts.seconds], device="sim"), dist.ReduceOp.MAX)
    return found.tolist()


@pytest.mark.long
@pytest.mark.ranks(2, seconds=170)
@pytest.mark.parametrize(
    ("sizes", "tokens", "passes"),
    [((64, 8, 64), 2048, 1), ((256, 6, 64), 64, 1), ((64, 6, 1024), 512, 1), ((128, 6, 64), 256, 2)],
    ids=["activations", "state", "logits", "accumulation"],
)
def test_it_fits_wherever_a_setting_does_and_is_about_as_fast(sizes, tokens, passes):
    """Each budget is just what one of the settings has needed.

    Here one block is a sixth of the model, so the settings to beat are those that leave a fifth of the budget free.
    tests/nullcuda/search.py compares with all that fit, at full size.
    """
    found = [peak_and_seconds(tokens, sizes, passes, **setting) for setting in SETTINGS]
    peaks = sorted(peak for peak, _ in found)
    for needed in [*peaks[::4], peaks[-1]]:
        best = min(seconds for peak, seconds in found if peak <= max(peaks[0], 0.8 * needed))
        with card_of(needed / 0.88):
            _, seconds = peak_and_seconds(tokens, sizes, passes, recompute="auto")
        assert seconds < 1.05 * best, (needed, seconds / best, found)


@pytest.mark.parametrize("who", [(0, 1), (1,)], ids=["every rank", "one rank"])
@pytest.mark.parametrize("passes", [1, 3])
def test_a_batch_may_double_at_any_step(who, passes):
    sizes = 64, 8, 512
    leanest, _ = peak_and_seconds(512, sizes, passes, **SETTINGS[-1])
    with card_of(1.15 * leanest):
        model, step = stepper(sizes, passes, recompute="auto")
        for tokens in (64, 64, 64, 128, 256, 256, 256, 512, 64):
            step(tokens if dist.get_rank() in who else 64)
            if tokens == 64:
                places = zeroshard.memory_report(model).bytes["optimizer"]
    assert places["cpu"] > 0


def test_it_leaves_room_for_the_state_of_an_optimizer_whose_first_steps_overflow():
    with_momentum = functools.partial(torch.optim.SGD, momentum=0.9)
    sizes = 256, 8
    unbounded, _ = peak_and_seconds(512, sizes, 1, with_momentum, stage=3)
    with card_of(0.7 * unbounded):
        model, step = stepper(sizes, 1, with_momentum, recompute="auto", loss_scale=2.0)
        with model.head.register_forward_hook(lambda module, args, output: output * torch.inf):
            for _ in range(3):
                step(512)
        assert not any(zeroshard.memory_report(model).bytes["optimizer"].values())
        for _ in range(3):
            step(512)


def test_it_makes_room_for_what_the_loop_allocates_later():
    unbounded, _ = peak_and_seconds(256, stage=3)
    with card_of(1.2 * unbounded):
        _, step = stepper(recompute="auto")
        for _ in range(3):
            step(256)
        kept = torch.empty(int(0.45 * unbounded), dtype=torch.uint8, device="sim")
        for _ in range(3):
            step(256)
    del kept


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"stage": 3, "compact_state": False}], ids=str)
@pytest.mark.parametrize("share", [0.25, 0.5, 1.5])
def test_results_are_those_of_plain_pytorch_as_the_choice_changes(make_optimizer, options, share, tmp_path):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(width=48, depth=6, tied=True), make_optimizer, units=[Block])
        for rows in (8, 8, 8, 8 + 60 * run.rank, 8, 8):
            for size in (8, rows):  # the larger batch finds gradients, and weights that are kept
                run.backward(F.cross_entropy(model(run.tokens(29, size)), run.tokens(29, size)) / 64)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

    state = 8 * sum(param.numel() for param in LanguageModel(width=48, depth=6).parameters())
    in_use = torch.tensor(in_use_without_a_model(), device="sim")  # earlier tests leave more on some ranks
    dist.all_reduce(in_use, dist.ReduceOp.MAX)
    budget = in_use.item() + 400_000 + int(share * state)
    tolerance = 0.03 if "precision" in options else 1e-4
    matches_oracle(loop, tolerance, memory_budget=budget, recompute="auto", offload_dir=tmp_path, **options)


def test_with_room_eight_passes_gather_the_weights_once():
    def gathers(passes, **options):
        return fourth_step(8, (), passes, stage=3, **options).total("collectives", "all_gather")

    buckets = gathers(1, memory_budget="1GB")
    assert gathers(8, memory_budget="1GB") == buckets <= 10
    assert gathers(8) > 12 * buckets


def test_with_room_a_step_never_synchronises():
    assert fourth_step(8, precision="bf16", recompute="auto").total("syncs") <= 1  # the test's own


def test_offloaded_inputs_take_under_3_percent_of_the_step():
    on_device, offloaded = (fourth_step(512, (96, 12), stage=3, recompute=how) for how in (True, "offload"))
    assert offloaded.total("bytes_to_host") >= 12 * 512 * 96 * 4
    assert offloaded.seconds < 1.03 * on_device.seconds


def test_rank_0_prints_the_choice_in_one_line():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        fourth_step(8, recompute="auto", memory_budget="1GB")
    lines = printed.getvalue().splitlines()
    assert len(lines) == (dist.get_rank() == 0)
    assert all("budget of 1.0 GB" in line and "blocks kept: 8;" in line for line in lines)


class Counting(Block):
    calls = itertools.count()

    def forward(self, x):
        next(Counting.calls)
        return super().forward(x)


class Communicating(Counting):
    def forward(self, x):
        dist.all_reduce(torch.ones(1, device=x.device))
        return super().forward(x)


class Checkpointed(LanguageModel):
    is_reentrant = False

    def hidden(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return x


def calls_in_each_step(model, block):
    run = ShardedRun(recompute="auto", units=[block])
    model.blocks = nn.ModuleList(block(7) for _ in range(3))
    model, optimizer = prepared(run, model)
    counts = []
    for _ in range(3):
        before = next(Counting.calls)
        train(run, model, optimizer, steps=1)
        counts.append((next(Counting.calls) - before - 1) / 3)
    return counts


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_block_that_a_framework_checkpoints_is_not_recomputed_again(is_reentrant):
    model = Checkpointed()
    model.is_reentrant = is_reentrant
    assert calls_in_each_step(model, Counting) == [2, 2, 2]


def test_a_block_that_communicates_is_always_recomputed():
    assert calls_in_each_step(LanguageModel(), Counting) == [2, 1, 1]
    assert calls_in_each_step(LanguageModel(), Communicating) == [2, 2, 2]


@pytest.mark.parametrize("options", [{"offload_optimizer": "cpu"}, {"memory_budget": "1MB"}], ids=str)
def test_what_the_host_cannot_hold_is_refused_with_the_least_that_would_do(options):
    model = Model(96, 8).to("sim")
    full = mock.patch.object(meter, "_host_memory", lambda: (100_000, float("inf")))
    with full, pytest.raises(zeroshard.ZeroshardError, match=r"host's memory.*least that would do is \d\.\d MB"):
        zeroshard.prepare(model, adamw(model.parameters()), stage=3, **options)
    zeroshard.prepare(model, adamw(model.parameters()), stage=3, **options)


def test_inputs_that_the_host_cannot_hold_stay_on_the_device_or_are_refused():
    steps = [stepper(recompute=how)[1] for how in ("auto", "offload")]
    with mock.patch.object(meter, "host_room", lambda: 1000):
        steps[0](64)
        with pytest.raises(zeroshard.ZeroshardError, match='recompute="offload" needs at least'):
            steps[1](64)


def test_an_out_of_memory_error_says_what_holds_the_memory():
    with card_of(4e6):
        _, step = stepper(stage=3)
        step(8)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            step(8192)
    caught.value.add_note("the user's")
    text = "".join(traceback.format_exception(caught.value))
    assert "the prepared Model holds: parameters" in text and 'recompute="auto"' in text and "the user's" in text
