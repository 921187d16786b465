"""`load`: check everything, and only then change anything. See Note [Loading]."""

# Note [Loading]
# A failed load must change nothing, and there is no room for a second copy of the shards. So they are read twice: once
# to check them, and once, from the same open files, into place. State that the optimizer does not have yet needs no
# such care, and is read once. Between the two passes go the small things, each with a way to undo it.

from __future__ import annotations

import contextlib
import copy
import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroshard import _compat
from zeroshard.checkpoint import files, joined, learned, opening, optimizers
from zeroshard.checkpoint.background import finish_earlier
from zeroshard.checkpoint.collecting import Collection, order_of
from zeroshard.checkpoint.experts import Saved
from zeroshard.checkpoint.group import CheckpointGroup
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.progress import progress
from zeroshard.checkpoint.reader import Reader
from zeroshard.checkpoint.source import Source
from zeroshard.checkpoint.tensorfile import blocks
from zeroshard.checkpoint.training_state import Optimizers, TrainingState, engines_of
from zeroshard.comm.control.votes import if_alike
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError
from zeroshard.memory.buffer import HOST, Buffer, Kind
from zeroshard.memory.shard import Shard
from zeroshard.optim import state
from zeroshard.process import randomness
from zeroshard.scaler import DynamicGradScaler
from zeroshard.tensor.sharded import ShardedTensor, flatten_like

LOADING = "zeroshard.load()"
_SAME_MODEL = "Build the model as it was built then."


def load(
    path: files.StrPath, model: nn.Module, optimizer: Optimizers = None, *, random_state: bool | None = None
) -> Any:
    """Restore what `save` wrote, and return its `extra`. Every rank calls this. If it fails, nothing has changed.

    The number of ranks, the mesh, the stage and the precision may differ from the save's.

    Args:
        path: A folder that `save` wrote, or DeepSpeed's `save_checkpoint`.
        model: The prepared model.
        optimizer: Its optimizer, or a list of them. Without one, only the model is restored.
        random_state: Whether to restore the random generators. By default they are restored only with an optimizer.
    """
    if random_state is None:
        random_state = bool(optimizer)  # a load that does not resume must keep the seed that was just set
    return load_as(path, model, optimizer, random_state, strict=True)


def load_as(path: files.StrPath, model: nn.Module, optimizer: Optimizers, random_state: bool, strict: bool) -> Any:
    """`load`. Unless it is `strict`, names that only the model or only the checkpoint has are passed over."""
    context = engines_of(model, LOADING)[0].context
    with context.session.uninterrupted(LOADING):
        return _load(CheckpointGroup(context, LOADING), path, model, optimizer, random_state, strict)


def _load(
    group: CheckpointGroup,
    path: files.StrPath,
    model: nn.Module,
    optimizer: Optimizers,
    random_state: bool,
    strict: bool,
) -> Any:
    finish_earlier(group)
    group.copies.settle()
    with contextlib.ExitStack() as stack, torch.no_grad(), torch.inference_mode(False):
        with group.all_or_none():
            folder = files.as_path(path, LOADING)
            training = TrainingState(model, optimizer, LOADING)
            for engine in training.engines:
                engine.before_any_edit()
            sources = [stack.enter_context(open_part()) for open_part in opening.parts_in(folder)]
            left_out = {name for source in sources for name in source.part.get("left out", ())}
            saved = {name for source in sources for name in source.parameters} | left_out
            training.count_ignored_as_own(shared=saved)
            training.count_parts_as_parameters(shared=saved)
        names = _names_by_stage(training, group)
        with group.all_or_none():
            reader = _our_part(sources, training, group, names)
            reader.follow_ties({name: training.names[param] for name, param in training.parameters.items()})
            training.leave_out(left_out)
            if not strict:
                _keep_common_names(training, reader)
            _check_parameters(training, reader)
            reader.describe_for(training)
            optimizers.check(training, reader)
        if group.agree([reader.identity, len(training.optimizers)], if_alike) is None:
            raise ZeroshardError(
                f"The ranks found different checkpoints (this one in {folder}), or were given different optimizers. "
                "Pass the same on every rank, on a file system that all hosts share."
            )
        with group.all_or_none():
            job = _Load(training, reader)
            reader.advance = stack.enter_context(progress(f"Loading {folder.name}", job.nbytes, group.leads))
            job.stage()
        if random_state:
            job.match_peers()
        with contextlib.ExitStack() as undo:
            with group.all_or_none():
                job.set_small_things(undo, random_state)
            undo.pop_all()
        job.overwrite()
    return job.extra


def _names_by_stage(training: TrainingState, group: CheckpointGroup) -> dict[str, list[list[str]]]:
    """Of its parameters and of the rest, for each of the job's stages."""
    sections = training.parameters, training.rest
    own = {str(group.stage): [[each for name in names for each in training.at_each_place(name)] for names in sections]}
    return training.context.agree_across_the_model(LOADING, own, operator.or_)


def _our_part(
    sources: list[Source], training: TrainingState, group: CheckpointGroup, names: dict[str, list[list[str]]]
) -> Source:
    folder = sources[0].folder
    stages = joined.by_stage(sources)
    # On any other mesh, tensor-parallel ranks must all take one part's random state, or their copies would drift apart.
    if [source.part.get("stage", number) for number, source in enumerate(sources)] == group.stage_of_parts:
        sources = [sources[group.part], *sources]
    saved_names = [stage[0].parameters for stage in stages]
    if joined.have_names_in_common(saved_names) or joined.have_names_in_common([each for each, _ in names.values()]):
        if len(stages) != group.stages:
            raise ZeroshardError(
                f"{folder} holds a model in {len(stages)} model-parallel parts, and this one has {group.stages}. Their "
                "number can change only if each parameter has a name of its own, as in the unsplit model."
            )
        sources = [source for source in sources if source in stages[group.stage]]
        names = {"": names[str(group.stage)]}
    sources = list(dict.fromkeys(sources))
    boxes = training.boxes()
    elsewhere = {name for lists in names.values() for each in lists for name in each} - {*boxes, *training.rest}
    is_whole = not elsewhere and all(box.shape == box.whole for box in boxes.values())
    if len(sources) == 1 and is_whole and not joined.is_divided(sources[0]):
        return sources[0]
    if not isinstance(sources[0], Reader):
        raise ZeroshardError(
            f"{folder} is another library's checkpoint, which a split model cannot load. Load it into the unsplit "
            "model, and save that."
        )
    reader = joined.Joined(sources)
    reader.keep(boxes, elsewhere)
    return reader


def _keep_common_names(training: TrainingState, reader: Source) -> None:
    training.leave_out(training.parameters.keys() - reader.parameters.keys())
    reader.parameters = {name: stored for name, stored in reader.parameters.items() if name in training.parameters}
    saved = reader.rest(0).keys()
    reader.elsewhere = {*reader.elsewhere, *(saved - training.rest.keys())}
    training.rest = {name: value for name, value in training.rest.items() if name in saved}


def _check_parameters(training: TrainingState, reader: Source) -> None:
    wanted = {
        name: param
        for name, param in training.parameters.items()
        if name in reader.parameters or param.requires_grad or not reader.may_lack_frozen
    }
    _check_names(wanted, reader.parameters, reader)
    if training.own_names and reader.size != training.context.session.size:
        raise ZeroshardError(
            f"{min(training.own_names.values())} is ignored, and so each rank's own, but {reader.folder} was saved by "
            f"{reader.size} ranks. Load it on as many."
        )
    boxes = training.boxes()
    for name, param in wanted.items():
        stored = reader.parameters[name]
        first = training.names[param]
        castable = stored.dtype == param.dtype or (stored.dtype.is_floating_point and param.is_floating_point())
        shape = stored.shape if stored.box is None else stored.box.whole
        if shape != boxes[name].whole or not castable:
            raise ZeroshardError(
                f"{name} is {boxes[name].whole} {param.dtype} in the model, but {shape} {stored.dtype} in "
                f"{reader.folder}. {_SAME_MODEL}"
            )
        if stored is not reader.parameters[first]:
            raise ZeroshardError(f"{name} is tied to {first} in the model, but not in {reader.folder}. {_SAME_MODEL}")


def _check_names(ours: dict[str, Any], saved: dict[str, Any], reader: Source) -> None:
    places = "the model", str(reader.folder)
    for names, others, (here, there) in ((ours, saved, places), (saved, ours, places[::-1])):
        if odd := [name for name in names if name not in others]:
            more = f" (and {len(odd) - 1} more)" if odd[1:] else ""
            raise ZeroshardError(f"{odd[0]}{more} is in {here} but not in {there}. {_SAME_MODEL}")


def _read_rest(training: TrainingState, reader: Source, rank: int) -> dict[str, Any]:
    """This rank's buffers and extra state, from what `rank` and the holders of our experts saved."""
    saved = reader.rest(rank)
    shares = {name: share for name, share in training.shares.items() if name in training.rest}
    if shares and "expert ranks" not in reader.part:
        saved |= _by_local_names(training, reader, rank, saved)
    saved = {name: each for name, each in saved.items() if name not in reader.elsewhere}
    _check_names(training.rest, saved, reader)
    return {
        name: saved[name].to_replace(current, name, shares[name].piece if name in shares else (0, 1))
        for name, current in training.rest.items()
    }


def _by_local_names(training: TrainingState, reader: Source, rank: int, saved: dict[str, Saved]) -> dict[str, Saved]:
    """Older saves do not say whose a rank's buffers are. But a rank that wrote an expert's weights held that expert."""
    shares = {name: share for name, share in training.shares.items() if name in training.rest}
    lists_were_divided = any(share.in_list and share.names[-1] not in saved for share in shares.values())
    writers: set[int] = set()
    replicas: set[int] = set()
    for param, name in training.names.items():
        p = state_of(param)
        if p and p.division and p.division.expert_group and (lists_were_divided or not p.division.in_list):
            writers.update(writer for writer, _, _ in reader.parameters[name].pieces)
            replicas.update(p.bucket.context.mesh.ranks)
    is_same_mesh = reader.size == training.context.session.size and writers <= replicas
    if writers and rank not in writers and not is_same_mesh:
        saved = reader.rest(min(writers))
    names = {name: training.local_name(name) if lists_were_divided else name for name in shares}
    return {name: saved[local] for name, local in names.items() if local in saved}


@dataclass(frozen=True)
class _Fill:
    """A stored tensor, and the shard that takes this rank's part of it."""

    stored: Stored
    shard: Shard
    like: torch.Tensor  # has the strides of the shard's tensor

    @property
    def reordered(self) -> bool:
        """Whether it was saved in another memory format, so that our elements lie all over it."""
        return self.stored.order != order_of(self.like)

    @property
    def span(self) -> tuple[int, int]:
        return (0, self.stored.numel) if self.reordered and self.shard.numel else self.shard.span

    @property
    def nbytes(self) -> int:
        return self.stored.encoding.nbytes(self.span[1] - self.span[0])

    def run(self, reader: Source) -> None:
        shard = self.shard
        if self.reordered and shard.numel:
            shard.write(flatten_like(reader.whole(self.stored), self.like)[slice(*shard.span)])
            return
        shard.fold()
        shift = shard.start - shard.span[0]
        shard.norm = None
        buffer = shard.buffer
        # A compact buffer must get whole blocks, wherever the stored pieces end.
        cuts = (
            reader.cuts(self.stored, *shard.span) if isinstance(buffer, Buffer) else blocks(*shard.span, buffer.dtype)
        )
        for start, stop in cuts:
            if isinstance(buffer, Buffer):
                values = buffer.blank(shift + start, shift + stop)
            else:
                values = torch.empty(stop - start, dtype=buffer.dtype, device=HOST)
            reader.read(self.stored, start, values)
            shard.write(values, start)


class _Load:
    def __init__(self, training: TrainingState, reader: Source) -> None:
        self.training = training
        self.reader = reader
        self.session = training.context.session
        self._in_place: list[_Fill] = []
        self._fresh: list[_Fill] = []
        self._whole: list[tuple[Stored, torch.Tensor]] = []
        self._sharded_state: dict[str, torch.Tensor] = {}
        for param, name in training.names.items():
            if name not in reader.parameters:
                continue
            if p := state_of(param):
                self._in_place.append(_Fill(reader.parameters[name], p.master, p.like))
            elif isinstance(param, ShardedTensor):
                self._in_place.append(_Fill(reader.parameters[name], param._sharded_storage.shard, param))
            else:
                self._whole.append((reader.parameters[name], param))
        if training.optimizers:
            self._find_room_for_state()

    def _find_room_for_state(self) -> None:
        """This reads no file, so no rank stops halfway: all must make sharded tensors at the same points."""
        training = self.training
        present = Collection(self.session.rank, writer=0)
        for number, optimizer in enumerate(training.optimizers):
            if optimizers.loads_plainly(optimizer):
                optimizers.describe(training, number, present)
        taken: set[Shard] = set()
        for key, stored in self.reader.tensors.items():
            if not stored.parameter or (p := state_of(training.parameters[stored.parameter])) is None:
                continue
            dtype = optimizers.dtype_for(stored, self.reader.parameters[stored.parameter], p.param)
            tensor: Any = present.tensors.get(present.own_keys.get(key, ""))
            shard = tensor._sharded_storage.shard if state.lines_up(tensor, p) and tensor.dtype == dtype else None
            if shard is not None and shard.buffer.kind is Kind.STATE and shard not in taken:
                taken.add(shard)
                self._in_place.append(_Fill(stored, shard, p.like))
                tensor = p.like_outer(tensor)
            else:
                tensor = state.zeros(p, key.rpartition("/")[2], dtype)
                self._fresh.append(_Fill(stored, tensor._sharded_storage.shard, p.like))
            self._sharded_state[key] = tensor

    @property
    def nbytes(self) -> int:
        twice = sum(fill.nbytes for fill in self._in_place) + sum(stored.nbytes for stored, _ in self._whole)
        return 2 * twice + sum(fill.nbytes for fill in self._fresh)

    def stage(self) -> None:
        """Read and check all that this rank needs, and change nothing."""
        training = self.training
        reader = self.reader
        rank = self.session.rank
        for spare in range(rank + self.session.size, reader.size, self.session.size):  # no rank takes these ranks' own
            reader.check_own(spare)
        source = rank if rank < reader.size else 0
        self._rest = _read_rest(training, reader, source)
        self._random = reader.own(rank, "random") if rank < reader.size else None
        self._learned = reader.learned(source)
        self.extra = reader.own(source, "extra")
        if self.extra is None:
            self.extra = reader.own(0, "extra")
        self._scalers = [reader.shared(scaler) for scaler in reader.part["scalers"]]
        for fill in self._in_place:
            reader.check(fill.stored, *fill.span)
            fill.shard.buffer.allocate()
        for stored, _ in self._whole:
            reader.check(stored, 0, stored.numel)
        for fill in self._fresh:
            fill.run(reader)
        self._state_dicts = [
            optimizers.read(training, number, reader, self._state_tensor) for number in range(len(training.optimizers))
        ]

    def match_peers(self) -> None:
        """A rank that the save did not have keeps its random state, or that of its first tensor-parallel rank."""
        context = self.training.context
        groups = context.model_parallel.tensor_groups if context.model_parallel else ()
        if groups and self._random is None:
            first = [randomness.capture(context.device)]
            for group in groups:
                dist.broadcast_object_list(first, group=group, device=context.device, group_src=0)
            self._random = first[0]

    def _state_tensor(self, stored: Stored) -> torch.Tensor:
        return self._sharded_state[stored.key] if stored.key in self._sharded_state else self.reader.whole(stored)

    def set_small_things(self, undo: contextlib.ExitStack, random_state: bool) -> None:
        training = self.training
        device = self.training.context.device
        if training.rest:
            before = {name: _copy(value) for name, value in training.rest.items()}
            undo.callback(training.set_rest, before)
            training.set_rest(self._rest)
        for optimizer, packed in zip(training.optimizers, self._state_dicts, strict=True):
            optimizers.install(optimizer, packed, undo)
        for engine, saved in zip(training.engines, self._scalers, strict=False):
            if isinstance(engine.scaler, DynamicGradScaler) and saved is not None:
                undo.callback(engine.scaler.load_state_dict, engine.scaler.state_dict())
                engine.scaler.load_state_dict(saved)
        if random_state and self._random is not None:
            undo.callback(randomness.restore, randomness.capture(device), device)
            randomness.restore(self._random, device)

    def overwrite(self) -> None:
        """The second pass. It fails only if a disk does, or if a file is edited in place while we read it."""
        session = self.session
        engines = self.training.engines
        is_learned = session.agree(LOADING, learned.shared_part(self.training, self._learned), if_alike) is not None
        with session.mutation(LOADING), _compat.no_torch_function():
            try:
                if is_learned:
                    learned.restore(self.training, self._learned)
                buckets = [bucket for engine in engines for bucket in engine.buckets]
                for bucket in buckets:
                    bucket.before_edit()
                for fill in self._in_place:
                    fill.run(self.reader)
                for stored, param in self._whole:
                    param.detach().copy_(self.reader.whole(stored))
                for optimizer in self.training.optimizers:
                    state.shard(optimizer)
                for bucket in buckets:
                    bucket.refresh_all()
            except BaseException as error:
                failure = session.fail(
                    f"{session.name(session.rank)} stopped halfway through {LOADING}, after every check had passed, "
                    f"so the weights are partly loaded. Start the job again. The cause: {type(error).__name__}: {error}"
                )
                raise failure if isinstance(error, Exception) else error from error
            torch.autograd.graph.increment_version([p.version_probe for engine in engines for p in engine.param_states])
            for engine, roundings in zip(engines, self.reader.part.get("roundings", ()), strict=False):
                engine.context.tiers.roundings = roundings
        session.agree(f"the end of {LOADING}")


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
