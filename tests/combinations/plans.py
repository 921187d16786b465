"""Draws a plan from a seed. A name that a list repeats is drawn more often."""

import dataclasses
import random
from dataclasses import dataclass, field

import torch
from support.paths import DEVICE
from torch import nn

import zeroshard
from combinations.models import Block, Own

MAX_NORM = 0.3
# Every option of `Config` is in the draw, or here with the reason. A test holds that.
NOT_DRAWN = {
    "file": "It is no option, and only says where the options came from.",
    "process_group": "Only the ranks can make a group, so `meshes.split` passes it.",
    "model_parallel_group": "`meshes.split` passes it, for a pipeline with `plain_groups`.",
    "experts": "`meshes.split` passes it, for experts that are no DTensors.",
}
ROUNDING_OPTIONS = ("compact_state", "compress_traffic", "precision", "reduce_dtype")

_KINDS = ["mlp"] * 3 + ["norm", "conv", "scalar", "empty", "transposed", "frozen", "unused", "packed", "double"]
_KINDS += ["batchnorm"]
_OPTIMIZERS = ["sgd", "momentum", "adamw", "adamw", "adamw", "adam", "two", "amsgrad"]
_ACTIONS = ["evaluate", "generate", "alone", "part", "scale", "row", "gathered", "freeze", "rate"]
_ACTIONS += ["reload", "state", "rollback", "export", "release", "offloaded", "stream"]
# Data-parallel, tensor-parallel, expert and pipeline ranks. The experts' lie within the data-parallel ones.
_LAYOUTS = [(2, 2, 1, 1), (1, 2, 1, 1), (1, 3, 1, 1), (2, 1, 2, 1), (4, 1, 2, 1), (4, 1, 4, 1), (2, 2, 2, 1)]
_LAYOUTS += [(2, 1, 1, 2), (1, 2, 1, 2), (2, 1, 2, 2), (3, 1, 1, 1)]


@dataclass
class Step:
    seed: int
    synced: list[bool]  # for each backward pass, whether it is outside `no_sync()`
    routes: list[list[list[int]]]  # for each pass and rank, the blocks that it runs
    clip: str | None
    spoilt_rank: int | None  # its loss is NaN
    set_to_none: bool
    actions: list[str]  # what the loop does after the step
    block: int  # the one that the actions touch
    inference_mode: bool


@dataclass
class Phase:
    ranks: int
    options: dict
    background: bool
    ddp: str | None  # "before" or "after" `prepare`
    sharded_init: bool
    repeats: bool = False  # it has the ranks and options of the phase before, so it must resume bit for bit
    steps: list[Step] = field(default_factory=list)


@dataclass
class Plan:
    width: int
    words: int
    blocks: list[tuple[str, int]]  # kind and hidden size
    tied: bool
    wanders: bool  # ranks run different blocks
    ignores: bool
    optimizer: str
    phases: list[Phase] = field(default_factory=list)


@dataclass
class MeshPhase:
    dp: int
    tp: int
    ep: int
    pp: int
    options: dict
    cut: int  # the first layer of a pipeline's second stage
    schedule: str
    dtensors: bool  # stacked experts are DTensors
    plain_groups: bool  # a pipeline names process groups, and no mesh
    no_sync: bool
    generates: bool
    background: bool
    steps: range

    @property
    def ranks(self):
        return self.dp * self.tp * self.pp


@dataclass
class MeshPlan:
    width: int
    words: int
    hidden: int
    listed: bool  # the experts are a list of modules, and no stack
    kinds: list[str]
    optimizer: str
    phases: list[MeshPhase] = field(default_factory=list)


class _Random(random.Random):
    def chance(self, probability):
        return self.random() < probability


def draw(seed):
    rng = _Random(seed)
    return _draw_mesh_plan(rng) if seed % 4 == 3 else _draw_plan(rng)


def rounds(options):
    return any(name in options for name in ROUNDING_OPTIONS)


def completed(options, folder):
    """Return a phase's options as `prepare` takes them."""
    options = options | {"offload_dir": f"{folder}/offload", "device": DEVICE}
    if options.get("loss_scale") == "dynamic":
        options["loss_scale"] = zeroshard.DynamicGradScaler(256, growth_interval=3, max_scale=1024)
    return options


def _draw_plan(rng):
    is_small = rng.chance(0.9)
    if is_small:
        widths, words, hidden = [2, 3, 7, 13, 32, 33], [5, 11, 37], [1, 2, 5, 17, 64]
    else:
        widths, words, hidden = [301, 384], [37, 3501, 7001], [3, 437, 1201]
    plan = Plan(
        width=rng.choice(widths),
        words=rng.choice(words),
        blocks=[(rng.choice(_KINDS), rng.choice(hidden)) for _ in range(rng.randint(1, 5))],
        tied=rng.chance(0.3),
        wanders=rng.chance(0.6),
        ignores=rng.chance(0.12),
        optimizer=rng.choice(_OPTIMIZERS + ["muon"] * is_small),
    )
    for _ in range(rng.choice([1, 2, 2, 3])):
        if plan.phases and rng.chance(0.3):
            phase = dataclasses.replace(plan.phases[-1], repeats=True)
        else:
            phase = _draw_phase(rng, plan, is_small)
        phase.steps = [_draw_step(rng, plan, phase) for _ in range(rng.randint(2, 6 if is_small else 3))]
        plan.phases.append(phase)
    return plan


def _draw_phase(rng, plan, is_small):
    ranks = rng.choice([1, 2, 2, 2, 3, 3, 4, 4, 5])
    if plan.ignores and plan.phases:
        ranks = plan.phases[-1].ranks  # each rank's own parameters load only on as many ranks
    options = _draw_options(rng, ranks, plan.optimizer, is_small)
    if plan.ignores:
        options["ignore"] = [Own]
    elif rng.chance(0.15):
        options["max_grad_norm"] = MAX_NORM
    ddp = rng.choice([None] * 6 + ["before", "after"])
    sharded_init = not plan.ignores and ddp != "before" and rng.chance(0.15)
    return Phase(ranks, options, background=rng.chance(0.4), ddp=ddp, sharded_init=sharded_init)


def _draw_options(rng, ranks, optimizer, is_small=True):
    options = {"stage": rng.choice([0, 1, 2, 2, 3, 3, 3, 3])}
    if options["stage"] and rng.chance(0.3):
        options["shard_size"] = rng.choice([size for size in range(1, ranks + 1) if ranks % size == 0])
    if options["stage"] and options.get("shard_size") != 1 and rng.chance(0.25):
        options["compress_traffic"] = True
    if optimizer in ("adamw", "adam", "two") and rng.chance(0.35):
        options["compact_state"] = True

    if is_small and rng.chance(0.2):  # the CPU computes slowly in 16 bits
        options["precision"] = rng.choice(["bf16", "fp16"])
    if rng.chance(0.4 if "precision" in options else 0.05):
        options["keep_fp32"] = rng.choice([[Block], [nn.Linear], [nn.Embedding, Block]])
    if options.get("precision") == "fp16" or rng.chance(0.1):
        options["loss_scale"] = rng.choice([64.0, "dynamic"])
    if rng.chance(0.07):
        options["reduce_dtype"] = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16])

    if rng.chance(0.15):
        options["memory_budget"] = rng.choice([2, 20, 2000] if is_small else [120, 2000]) * 10**6
    else:
        if rng.chance(0.35):
            options["offload_optimizer"] = rng.choice(["cpu", "disk"])
        if options["stage"] == 3 and rng.chance(0.35):
            options["offload_params"] = rng.choice(["cpu", "disk"])
    if rng.chance(0.2):
        options["pin_memory"] = rng.chance(0.5)

    if rng.chance(0.25):
        options["recompute"] = rng.choice([True, "offload", "auto"])
    if rng.chance(0.2):
        options["overlap"] = False
    if rng.chance(0.7):
        options["units"] = rng.choice([[Block], [nn.Linear]])
    if rng.chance(0.1):
        options["timeout"] = rng.choice([30, 10_000.0])
    return options


def _draw_step(rng, plan, phase):
    def route():
        every = list(range(len(plan.blocks)))
        return rng.choices(every, k=rng.randint(0, len(every) + 1)) if plan.wanders else every

    passes = rng.choice([1, 1, 2, 3])
    synced = [rng.chance(0.5) for _ in range(passes - 1)] + [rng.chance(0.85)]
    clip, spoilt_rank = None, None
    if synced[-1] and not plan.ignores:  # otherwise each rank would find a norm of its own
        clip = rng.choice([None, None, "torch", "inf", "optimizer", "value"])
    skips_overflows = "loss_scale" in phase.options or "precision" in phase.options
    if skips_overflows and rng.chance(0.15):
        spoilt_rank = rng.randrange(phase.ranks)
    return Step(
        seed=rng.randrange(10**6),
        synced=synced,
        routes=[[route() for _ in range(phase.ranks)] for _ in range(passes)],
        clip=clip,
        spoilt_rank=spoilt_rank,
        set_to_none=rng.chance(0.85),
        actions=rng.sample(_ACTIONS, rng.choice([0, 1, 1, 2, 3])),
        block=rng.randrange(len(plan.blocks)),
        inference_mode=rng.chance(0.5),
    )


def _draw_mesh_plan(rng):
    plan = MeshPlan(
        width=rng.choice([5, 8, 33]),
        words=rng.choice([13, 16, 75]),
        hidden=rng.choice([12, 36]),
        listed=rng.chance(0.5),
        kinds=rng.choices(["mlp", "norm", "frozen", "scalar", "unused"], k=2),
        optimizer=rng.choice(["momentum", "adamw", "adamw", "two", "amsgrad"]),
    )
    for number in range(rng.choice([1, 2, 2, 3])):
        dp, tp, ep, pp = rng.choice(_LAYOUTS)
        options = _draw_options(rng, dp, plan.optimizer)
        if pp > 1 and options.get("precision") == "fp16":
            del options["precision"]  # a schedule runs backward itself, with no loss scale
        phase = MeshPhase(
            *(dp, tp, ep, pp, options),
            cut=rng.choice([2, 3]),
            schedule=rng.choice(["GPipe", "1F1B"]),
            dtensors=rng.chance(0.4) and tp == pp == 1,
            plain_groups=rng.chance(0.4) and pp > 1 and tp == 1,
            no_sync=rng.chance(0.4),
            generates=rng.chance(0.4) and pp == 1,
            background=rng.chance(0.4),
            steps=range(3 * number, 3 * number + 3),
        )
        plan.phases.append(phase)
    return plan
