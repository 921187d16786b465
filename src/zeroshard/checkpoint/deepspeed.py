"""Reads what DeepSpeed's `save_checkpoint` writes at stages 1, 2 and 3. See Note [DeepSpeed's files]."""

# Note [DeepSpeed's files]
# A model file has the buffers, the frozen weights, the counts of steps, and the names and shapes of the trained
# parameters in the order in which they were flattened. Stage 3 writes one for each rank, and the others just one.
#
# Each rank's optimizer file has its part of the fp32 masters as a few flat tensors, and the optimizer's state for each
# of those. At stages 1 and 2 a flat tensor is the rank's stretch of a whole parameter group. At stage 3 it is a run of
# parameters, of each of which the rank has an equal, padded share.

from __future__ import annotations

import contextlib
import copy
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zeroshard.checkpoint import deepspeed_matching, files, huggingface, pickles, tree
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.source import Block, Source
from zeroshard.checkpoint.tensorfile import blocks
from zeroshard.checkpoint.training_state import TrainingState
from zeroshard.configfile import SCHEDULED_STEPS
from zeroshard.errors import ZeroshardError
from zeroshard.memory import raw
from zeroshard.optim.prepared import PreparedOptimizer
from zeroshard.scaler import DynamicGradScaler

_OPTIMIZER_FILE = re.compile(r"(?P<prefix>(?:bf16_)?zero_pp_rank_)(?P<rank>\d+)_mp_rank_00_optim_states\.pt")
_OF_A_SPLIT_MODEL = re.compile(r".*mp_rank_(?!00_)\d+_.*|layer_\d+.*|expp_rank_.*")
# The keys of a model file that are DeepSpeed's own affair. The others are the script's, or counts that it may want.
_INTERNAL = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments
    data_sampler random_ltd sparse_tensor_module_names dp_world_size mp_world_size ds_config ds_version
    checkpoint_parallel_dimensions universal_checkpoint_info"""
_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_KEEP_TOGETHER = "Keep the files of one save together."
_FORGET_EVERY = 1 << 24  # bytes read


def is_in(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_states.pt"))


class _Stretch(NamedTuple):
    """Some of a parameter's elements, within one of a rank's flat tensors."""

    rank: int
    start: int
    stop: int


class _Partition(NamedTuple):
    """One rank's optimizer file. Both lists have an entry for each flat tensor."""

    path: Path
    content: dict[str, Any]
    masters: list[torch.Tensor]
    states: list[dict[str, Any]]
    groups: list[dict[str, Any]]  # the optimizer's


class DeepSpeedReader(Source):
    may_lack_frozen = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.tensors = {}
        self.parameters = {}
        self.part = {"optimizers": [], "scalers": [], "transformers": _config_files(folder)}
        self._values: dict[str, list[torch.Tensor]] = {}  # of each stored tensor, flat and in order
        self._state: dict[str, dict[str, Any]] = {}  # encoded, by parameter
        self._group_of: dict[str, int] = {}
        self._state_keys: dict[str, set[str]] = {}  # by parameter
        # By rank: a parameter's name, some of its masters, and the same elements of the model file's weight.
        self._copies: dict[int, list[tuple[str, torch.Tensor, torch.Tensor]]] = {}
        self._unforgotten = 0

        self._partitions = _read_partitions(folder)
        self.size = len(self._partitions)
        self._is_stage_3 = "fp32_flat_groups" in self._partitions[0].content
        names = [f"zero_pp_rank_{rank}_" for rank in range(self.size)] if self._is_stage_3 else [""]
        self._model_paths = [folder / f"{name}mp_rank_00_model_states.pt" for name in names]
        self._models = [pickles.read(path) for path in self._model_paths]
        with _understanding(self._model_paths[0]):
            steps = self._models[0]["global_steps"]
            for path, model in zip(self._model_paths, self._models, strict=True):
                _require_alike(model["global_steps"], steps, path, self._model_paths[0])
            self.identity = f"DeepSpeed, step {steps}"
            self._find_trained()
            self._find_frozen()
            self._check_progress()

    def _check_progress(self) -> None:
        first = self._partitions[0]
        # A count for a whole group rises with each of its flat tensors, of which stage 3 may have several.
        counts_groups = self._is_stage_3 and any("step" in group for group in first.groups)
        counts = [int(state["step"]) for state in first.states if "step" in state and not counts_groups]
        rates = [float(group["lr"]) for group in first.groups]
        scaler = first.content.get("loss_scaler")
        if how := deepspeed_matching.other_progress(self._models[0], counts, rates, scaler, bool(self._copies)):
            raise ZeroshardError(
                f"{first.path} is not of the same save as {self._model_paths[0].name}: {how}. {_KEEP_TOGETHER} If the "
                "run resumed without its optimizer's state, take the weights with DeepSpeed's zero_to_fp32.py."
            )

    def _find_trained(self) -> None:
        first = self._partitions[0]
        locate = self._stretches_at_stage_3 if self._is_stage_3 else self._stretches_in_groups
        for name, shape, flat, stretches in locate():
            masters = [self._partitions[rank].masters[flat][start:stop] for rank, start, stop in stretches]
            self.parameters[name] = self._add(f"model/{name}", shape, masters)
            self._note_copies(name, stretches, masters)
            self._state_keys[name] = set(first.states[flat]) - {"step"}
            holders = (index for index, group in enumerate(first.groups) if flat in group["params"])
            self._group_of[name] = next(holders, flat)
            encoded = {}
            for key, value in first.states[flat].items():
                if torch.is_tensor(value) and value.ndim:
                    parts = [self._partitions[rank].states[flat][key][start:stop] for rank, start, stop in stretches]
                    encoded[key] = {"tensor": self._add(f"optimizer/{name}/{key}", shape, parts, name).key}
                else:
                    value = torch.tensor(float(value)) if key == "step" else value
                    encoded[key] = tree.encode(value, ("optimizer", name, key), self._put)
            if encoded:
                self._state[name] = {"dict": [list(pair) for pair in encoded.items()]}

    def _note_copies(self, name: str, stretches: list[_Stretch], masters: list[torch.Tensor]) -> None:
        """Below stage 3 the model file has the weight too, and `check_own` compares the two."""
        weight = self._models[0]["module"].get(name)
        sizes = [part.numel() for part in masters]
        if self._is_stage_3 or weight is None or not deepspeed_matching.holds_weights(self._models[0]):
            return
        if weight.numel() == sum(sizes) > 1:  # a script may clamp a temperature after the step, and before the save
            for stretch, own, copied in zip(stretches, masters, weight.reshape(-1).split(sizes), strict=True):
                self._copies.setdefault(stretch.rank, []).append((name, own.detach(), copied))

    def _stretches_in_groups(self) -> Iterator[tuple[str, Sequence[int], int, list[_Stretch]]]:
        paddings = self._partitions[0].content.get("param_alignment_paddings")
        for flat, shapes in enumerate(self._models[0]["param_shapes"]):
            sizes = [partition.masters[flat].numel() for partition in self._partitions]
            offset = 0
            for place, (name, shape) in enumerate(shapes.items()):
                stretches = []
                start = offset
                for rank, size in enumerate(sizes):
                    if max(start, 0) < min(start + math.prod(shape), size):
                        stretches.append(_Stretch(rank, max(start, 0), min(start + math.prod(shape), size)))
                    start -= size
                yield name, shape, flat, stretches
                offset += math.prod(shape) + (paddings[flat][place] if paddings else 0)
            self._require_length(0 <= sum(sizes) - offset < 2 * self.size)

    def _stretches_at_stage_3(self) -> Iterator[tuple[str, Sequence[int], int, list[_Stretch]]]:
        sizes = [masters.numel() for masters in self._partitions[0].masters]
        shapes = {name: shape for each in self._models[0]["param_shapes"] for name, shape in each.items()}
        self._require_length(sum(-(-math.prod(shape) // self.size) for shape in shapes.values()) == sum(sizes))
        flat = offset = 0
        for name, shape in shapes.items():
            numel = math.prod(shape)
            share = -(-numel // self.size)
            while offset + share > sizes[flat]:
                flat, offset = flat + 1, 0
            lengths = [min(share, numel - rank * share) for rank in range(self.size)]
            yield name, shape, flat, [_Stretch(rank, offset, offset + n) for rank, n in enumerate(lengths) if n > 0]
            offset += share

    def _require_length(self, fits: bool) -> None:
        if not fits:
            raise ZeroshardError(
                f"The optimizer files in {self.folder} do not hold the parameters that {self._model_paths[0].name} "
                f"lists. {_KEEP_TOGETHER}"
            )

    def _find_frozen(self) -> None:
        model = self._models[0]
        tied = dict(model.get("shared_params") or {})
        if self._is_stage_3:
            for name, shape in (model.get("frozen_param_shapes") or {}).items():
                shares = [each["frozen_param_fragments"][name].reshape(-1) for each in self._models]
                ends = [max(math.prod(shape) - rank * shares[0].numel(), 0) for rank in range(self.size)]
                parts = [share[:end] for share, end in zip(shares, ends, strict=True)]
                self.parameters.setdefault(name, self._add(f"frozen/{name}", shape, parts))
        else:
            for name, value in model["module"].items():
                if not self._is_own(name) and name not in self.parameters and name not in tied:
                    self.parameters[name] = self._add(f"frozen/{name}", value.shape, [value.reshape(-1)])
        self.parameters |= {name: self.parameters[first] for name, first in tied.items() if first in self.parameters}

    def _is_own(self, name: str) -> bool:
        """Whether an entry of the state dict is no parameter."""
        return name in self._models[0]["buffer_names"] or name.endswith("_extra_state")

    def _add(self, key: str, shape: Sequence[int], values: list[torch.Tensor], parameter: str = "") -> Stored:
        self._require_length(sum(part.numel() for part in values) == math.prod(shape))
        self._values[key] = [part.detach() for part in values]
        dtype = values[0].dtype if values else torch.float32
        self.tensors[key] = Stored(key, dtype, tuple(shape), tuple(range(len(shape))), parameter, ())
        return self.tensors[key]

    def _put(self, tensor: torch.Tensor, trail: tree.Trail) -> str:
        return self._add("/".join(map(str, trail)), tensor.shape, [tensor.reshape(-1)]).key

    # In the terms of the job that loads it

    def trained(self) -> set[str]:
        return {name for name, stored in self.parameters.items() if not stored.key.startswith("frozen/")}

    def follow_ties(self, first_names: Mapping[str, str]) -> None:
        """DeepSpeed does not list a layer as shared if one parent holds it twice. Its state dict has both names."""
        state = self._models[0]["module"] or {}
        for name, first in first_names.items():
            if first in self.parameters and name in state and first in state:
                is_only_a_name = self._is_stage_3 and name not in self.parameters
                if is_only_a_name or (not self._is_stage_3 and state[name].is_set_to(state[first])):
                    self.parameters[name] = self.parameters[first]

    def describe_for(self, training: TrainingState) -> None:
        if training.context.session.rank < self.size:
            self.check_own(training.context.session.rank)
        self.part["optimizers"] = [self._describe(each, training.names_in(each)) for each in training.optimizers[:1]]
        saved = self._partitions[0].content.get("loss_scaler")
        scaler = training.engines[0].scaler
        if isinstance(scaler, DynamicGradScaler) and hasattr(saved, "cur_hysteresis"):
            self.part["scalers"] = [tree.encode(scaler.state_dict() | _scaler_state(saved), ("scaler",), self._put)]

    def _describe(self, optimizer: PreparedOptimizer, names: list[list[str]]) -> dict[str, Any]:
        """DeepSpeed's optimizers have other keys than torch's, and their groups hold no frozen parameters."""
        fix = "Build the optimizer as it was built then, or pass none to load only the weights."
        if left_out := self._group_of.keys() - {name for held in names for name in held}:
            raise ZeroshardError(f"{min(left_out)} was trained in {self.folder}, but is not in the optimizer. {fix}")
        saved_groups = self._partitions[0].groups
        groups = []
        for index, (group, held) in enumerate(zip(optimizer.param_groups, names, strict=True)):
            numbers = {self._group_of[name] for name in held if name in self._group_of}
            if len(numbers) > 1:
                raise ZeroshardError(f"Group {index} of the optimizer was several groups in {self.folder}. {fix}")
            saved = saved_groups[numbers.pop()] if numbers and saved_groups else group
            keys = {key for name in held for key in self._state_keys.get(name, ())}
            if not deepspeed_matching.is_of_this_optimizer(optimizer, group, saved, keys):
                raise ZeroshardError(f"{self.folder} is of another optimizer than {type(optimizer).__name__}. {fix}")
            settings = group | {
                key: value
                for key, value in saved.items()
                if (key in group or key == "initial_lr") and key not in _NOT_SETTINGS
            }
            if SCHEDULED_STEPS in group:
                settings[SCHEDULED_STEPS] = self._models[0]["global_steps"] - self._models[0]["skipped_steps"]
            encoded = {
                key: tree.encode(value, ("groups", index, key), self._put)
                for key, value in settings.items()
                if key not in _NOT_SETTINGS[:2]
            }
            groups.append({"params": held, "settings": encoded})
        kind = type(optimizer).__name__
        return {"class": kind, "groups": groups, "state": self._state, "other state": {"dict": []}, "other": {}}

    # Reading

    def own(self, rank: int, section: str) -> Any:
        model = self._models[rank if self._is_stage_3 else 0]
        if section == "model":
            return copy.deepcopy({name: value for name, value in model["module"].items() if self._is_own(name)})
        if section == "extra":
            return copy.deepcopy({key: value for key, value in model.items() if key not in _INTERNAL.split()})
        return None

    def check_own(self, rank: int) -> None:
        for path in [self._partitions[rank].path, *self._model_paths[rank : rank + 1]]:
            pickles.check(path)
        for name, masters, weights in self._copies.get(rank, ()):
            if not deepspeed_matching.are_copies(weights, masters):
                pickles.check(self._model_paths[0])  # damage would be the better explanation
                raise ZeroshardError(
                    f"{self._partitions[rank].path} is not of the same save as {self._model_paths[0].name}: they hold "
                    f"different values of {name}. {_KEEP_TOGETHER} If the script edited that weight after its last "
                    'step, take the weights from the "module" of the model file, which is an ordinary state dict.'
                )
            self._note_read(masters.nbytes + weights.nbytes)

    def _blocks(self, stored: Stored, start: int, stop: int) -> Iterator[Block]:
        first = 0
        for values in self._values[stored.key]:
            for low, high in blocks(max(first, start), min(first + values.numel(), stop), stored.dtype):
                yield low, high, functools.partial(self._copy, values[low - first : high - first])
            first += values.numel()

    def _copy(self, values: torch.Tensor, into: torch.Tensor) -> None:
        into.copy_(values)
        self.advance(values.nbytes)
        self._note_read(values.nbytes)

    def _note_read(self, nbytes: int) -> None:
        """The files are mapped, so what has been read counts as this rank's memory until it is forgotten."""
        self._unforgotten += nbytes
        if self._unforgotten > _FORGET_EVERY:
            self._unforgotten = 0
            raw.forget_mapped(r"_states\.pt$")


def _read_partitions(folder: Path) -> list[_Partition]:
    with files.reading(folder):
        names = sorted(path.name for path in folder.iterdir())
    if split := next(filter(_OF_A_SPLIT_MODEL.fullmatch, names), None):
        raise ZeroshardError(
            f"{folder / split} belongs to a model that DeepSpeed had split by tensors, layers or experts, and only its "
            "data-parallel checkpoints can be read. Consolidate it with DeepSpeed's ds_to_universal."
        )
    found = {int(match["rank"]): match for match in map(_OPTIMIZER_FILE.fullmatch, names) if match}
    if not found:
        raise ZeroshardError(
            f"{folder} has no zero_pp_rank_*_optim_states.pt. Restore those files. At stage 0 there are "
            'none, and the "module" and "optimizer" of its model file are ordinary state dicts.'
        )
    prefix = found[min(found)]["prefix"]

    def read(rank: int) -> _Partition:
        return _read_partition(folder / f"{prefix}{rank}_mp_rank_00_optim_states.pt")

    first = read(0)
    with _understanding(first.path):
        count = first.content["partition_count"]
        ranks = max(count) if isinstance(count, list) else count
    if max(found) >= ranks:
        raise ZeroshardError(
            f"{folder / found[max(found)].string} is not of this save, which {ranks} ranks made. Remove it."
        )
    partitions = [first, *map(read, range(1, ranks))]
    for partition in partitions:
        _require_alike(_signature(partition), _signature(first), partition.path, first.path)
    return partitions


def _read_partition(path: Path) -> _Partition:
    file = pickles.read(path)
    with _understanding(path):
        content = file["optimizer_state_dict"]
        is_stage_3 = "fp32_flat_groups" in content
        masters = content["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"]
        if is_stage_3 and not all(each.numel() for each in masters):
            raise ZeroshardError(
                f"{path} has no weights, since DeepSpeed had offloaded its optimizer to NVMe. Load the checkpoint with "
                "DeepSpeed, and save it again with the optimizer on the CPU."
            )
        inner = content["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"]
        if isinstance(inner, list):  # with `elastic_checkpoint`, which keeps no groups
            step = {"step": content["base_optimizer_state_step"]} if "base_optimizer_state_step" in content else {}
            return _Partition(path, content, masters, [step | state for state in inner], [])
        states = [dict(inner["state"].get(flat, {})) for flat in range(len(masters))]
        for group in inner["param_groups"]:  # some fused optimizers count a group's steps
            for flat in group["params"] if "step" in group else ():
                states[flat].setdefault("step", group["step"])
        return _Partition(path, content, masters, states, inner["param_groups"])


def _signature(partition: _Partition) -> list[Any]:
    """What all the ranks' files of one save have in common."""
    steps = [float(state.get("step", 0)) for state in partition.states]
    rates = [float(group["lr"]) for group in partition.groups]
    sizes = [each.numel() for each in partition.content.get("fp32_flat_groups", ())]
    return [
        partition.content.get("partition_count"),
        [sorted(state) for state in partition.states],
        steps,
        rates,
        sizes,
        partition.content.get("ds_version"),
        [getattr(partition.content.get("loss_scaler"), name, None) for name in ("cur_iter", "cur_scale")],
    ]


def _require_alike(ours: object, theirs: object, path: Path, other: Path) -> None:
    if ours != theirs:
        raise ZeroshardError(f"{path} is not of the same save as {other.name}. {_KEEP_TOGETHER}")


@contextlib.contextmanager
def _understanding(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, AttributeError, TypeError) as error:
        raise files.damaged(path, f"it is not as DeepSpeed writes it ({type(error).__name__}: {error})") from error


def _scaler_state(saved: Any) -> dict[str, float]:
    clean_steps = saved.cur_iter - saved.last_overflow_iter - 1
    return {
        "scale": float(saved.cur_scale),
        "overflows": saved.delayed_shift - saved.cur_hysteresis,
        "clean_steps": clean_steps and (clean_steps - 1) % saved.scale_window + 1,  # since it last grew
    }


def _config_files(folder: Path) -> dict[str, Any]:
    """transformers' Trainer leaves the model's config beside DeepSpeed's folder."""
    found = {}
    for path in (folder.parent / name for name in (huggingface.CONFIG, huggingface.GENERATION_CONFIG)):
        with contextlib.suppress(OSError, ValueError):
            found[path.name] = json.loads(path.read_bytes())
    is_a_models = "model_type" in found.get(huggingface.CONFIG, ())
    return {"files": found if is_a_models else {}, "tied": []}
