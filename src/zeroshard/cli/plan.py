"""`zeroshard plan`: memory and traffic for each stage, before anything is built."""

import argparse
import functools
import json
import math
from typing import Any

import torch

from zeroshard import configfile
from zeroshard.cli import plan_activations, plan_fit, plan_mesh, planning, settings
from zeroshard.cli.plan_mesh import MeshSizes
from zeroshard.config import COMPUTE_DTYPES, Config, from_config_file, resolve
from zeroshard.configfile import own_keys
from zeroshard.errors import ZeroshardError
from zeroshard.layout.sizes import format_bytes, parse_bytes


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("plan", help="memory and traffic for each stage", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--params", type=_count, metavar="N", help="the number of parameters, such as 7.5e9 or 7B")
    source.add_argument("--model", metavar="NAME", help="a transformers name or folder; no weights are read")
    parser.add_argument("--ranks", type=_count, metavar="N", help="default: the config file's, or 1")
    parser.add_argument("--mesh", type=MeshSizes.parse, metavar="SIZES", help="such as dp=8,tp=4,pp=2,ep=4")
    parser.add_argument("--precision", choices=planning.PRECISIONS, help="default: the config file's, or fp32")
    parser.add_argument("--shard-size", type=_count, metavar="N", help="shard within sets of this many ranks")
    parser.add_argument("--compact-state", action="store_true", help="as prepare's option of that name")
    parser.add_argument("--compress-traffic", action="store_true", help="the same")
    parser.add_argument("--lora", type=_count, metavar="RANK", help="train only adapters, on every linear layer")
    parser.add_argument("--quantised", "--quantized", type=int, choices=(4, 8), help="the bits of a base under --lora")
    parser.add_argument("--tokens", type=_count, metavar="N", help="of one pass on one rank: add the activations")
    parser.add_argument("--passes", type=_count, metavar="N", help="in a step. Default: the config file's, or 1")
    parser.add_argument("--memory", "--device-memory", metavar="SIZE", help="of one device, such as 80GB: recommend")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="whose buckets and traffic to plan")
    settings.add_arguments(parser, ": say what becomes of each key")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.params or arguments.model or arguments.config):
        raise ZeroshardError("Say what to plan for: --params, --model or --config.")
    if arguments.quantised and not arguments.lora:
        raise ZeroshardError("A quantised base is frozen, so something else must train. Add --lora RANK.")
    memory = arguments.memory and parse_bytes(arguments.memory)
    if arguments.memory is not None and not memory:
        raise ZeroshardError(f"--memory {arguments.memory} is no size. Write it as 80GB or 24GiB.")
    data: dict[str, Any] = {}
    text: list[str] = []
    file = configfile.read(arguments.config) if arguments.config else None
    if file is not None:
        data["config"] = file.account.as_data()
        if not arguments.json:  # at once, since options that do not go together raise below
            print(file.account, end="\n\n" if arguments.params or arguments.model else "\n")
    config = None if file and file.account.refused else resolve(from_config_file(file), own_keys.parse(arguments.set))
    if config and (arguments.params or arguments.model):
        _plan(arguments, config, file, memory, data, text)
    if arguments.json or text:
        print(json.dumps(data) if arguments.json else "\n\n".join(text))
    if file is not None:
        file.account.check()
    return 0


def _plan(
    arguments: argparse.Namespace,
    config: Config,
    file: configfile.ConfigFile | None,
    memory: int | None,
    data: dict[str, Any],
    text: list[str],
) -> None:
    """Add the model's plan to `data` and to `text`."""
    mesh = arguments.mesh or (MeshSizes(tp=file.autotp_size, ep=file.autoep_size) if file else MeshSizes())
    mesh = mesh.on(arguments.ranks or (file.launch.ranks if file and not mesh.dp else None))
    is_split = mesh != MeshSizes(dp=mesh.ranks)
    if arguments.tokens and is_split:
        raise ZeroshardError(f"--tokens cannot tell the activations of a model that is split ({mesh}). Leave it out.")
    precision = arguments.precision or config.precision
    dtype = COMPUTE_DTYPES[precision] or torch.float32
    model = planning.pretrained(arguments.model) if arguments.model else planning.stand_in(arguments.params)
    count = sum(param.numel() for param in model.parameters())
    experts = plan_mesh.cut(model, mesh)
    if arguments.lora:
        planning.with_adapters(model, arguments.lora, arguments.quantised, dtype)

    @functools.cache
    def rows(compact: bool) -> list[planning.Row]:
        compress = arguments.compress_traffic or config.compress_traffic
        options = Config(stage=3, precision=precision, compact_state=compact, compress_traffic=compress)
        buckets = planning.buckets_of(model, options, torch.device(arguments.device), experts)
        return planning.rows(buckets, mesh.dp, arguments.shard_size or config.shard_size)

    compact = arguments.compact_state or config.compact_state
    table = rows(compact)
    data |= {"params": count, "ranks": mesh.ranks, "precision": precision, "stages": [row.as_data() for row in table]}
    where = f"{mesh.ranks} ranks"
    if is_split:
        data["mesh"] = mesh._asdict()
        where += f" ({mesh}), without the traffic of the model's own parallelism"
    text.append(f"{count:,} parameters in {precision} with Adam, on {where}. For each rank:\n\n{_table(table)}")
    if not arguments.tokens:
        if memory:
            data["recommendation"] = planning.recommend(table, memory)
            text.append(_advice(data["recommendation"], memory))
        return

    if arguments.model:
        a_pass = plan_activations.of_pretrained(planning.pretrained(arguments.model), arguments.tokens, dtype)
    else:
        a_pass = plan_activations.by_formula(count, len(list(model.children())), arguments.tokens, dtype)
    passes = arguments.passes or (file and file.accumulation_steps) or 1
    set_ups = plan_fit.set_ups(lambda stage, is_compact: rows(is_compact)[stage].needs, a_pass, passes, compact)
    data["activation_bytes"] = a_pass.kept.in_all
    data["set_ups"] = [each._asdict() for each in set_ups]
    text.append(plan_fit.describe(set_ups, a_pass, arguments.tokens))
    if memory:
        data["recommendation"] = plan_fit.fastest(set_ups, memory)
        text.append(plan_fit.advice(set_ups, memory, compact))


def _table(table: list[planning.Row]) -> str:
    lines = [f"{'stage':<7}{'model state':>13}{'in flight':>13}{'sent a step':>13}"]
    for row in table:
        sizes = row.model_state, row.needs.in_flight, row.needs.traffic
        lines.append(f"{row.stage:<7}" + "".join(f"{format_bytes(size):>13}" for size in sizes))
    spare = format_bytes(table[1].whole_gradient)
    note = (
        f"Activations come on top. Stage 1 counts a whole gradient ({spare}), which only no_sync() makes a rank hold."
    )
    return "\n".join([*lines, "", note])


def _advice(options: dict[str, Any] | None, memory: int) -> str:
    device = f"{format_bytes(memory)}, with {planning.ACTIVATIONS:.0%} left for activations"
    if options is None:
        return f"Nothing fits in {device}: the largest layers alone are too big. Split them, or use a larger device."
    return f"The fastest that fits in {device}: {plan_fit.written(options)}"


def _count(text: str) -> int:
    power = {"k": 3, "m": 6, "b": 9, "t": 12}.get(text[-1:].lower(), 0)
    try:
        value = float(text[:-1] if power else text) * 10**power
    except ValueError:
        value = math.nan
    if not 1 <= value < 1e15 or abs(value - round(value)) > 1e-3:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1e15")
    return round(value)
