"""`save`: every rank writes its own file, and the leader commits them. See Note [Commit]."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Literal, overload

from torch import nn

from zeroshard.checkpoint import copies, files, huggingface, learned, manifest, optimizers, tree
from zeroshard.checkpoint.background import BackgroundSave, finish_earlier
from zeroshard.checkpoint.collecting import Collection
from zeroshard.checkpoint.commit import PendingCommit, check_shared, earlier_mode, partial
from zeroshard.checkpoint.group import CheckpointGroup
from zeroshard.checkpoint.progress import progress
from zeroshard.checkpoint.rankfile import Piece, RankWriter
from zeroshard.checkpoint.training_state import Optimizers, TrainingState, engines_of, undistributed
from zeroshard.engine.engine import Engine
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError
from zeroshard.memory.buffer import HOST
from zeroshard.process import randomness
from zeroshard.scaler import DynamicGradScaler

SAVING = "zeroshard.save()"


@overload
def save(
    path: files.StrPath,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: Literal[True],
    frozen: bool = True,
) -> BackgroundSave: ...
@overload
def save(
    path: files.StrPath,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: bool = False,
    frozen: bool = True,
) -> BackgroundSave | None: ...
def save(
    path: files.StrPath,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: bool = False,
    frozen: bool = True,
) -> BackgroundSave | None:
    """Write a checkpoint to the folder `path`, replacing any that is there, all at once. Every rank calls this.

    It holds the weights, the optimizer's state, the loss scale, and each rank's buffers, random state and `extra`.

    Args:
        path: A folder that all ranks can reach.
        model: The prepared model.
        optimizer: Its optimizer, or a list of them.
        extra: Anything else that `load` should give back to this rank, such as a scheduler's state dict.
        background: Whether to return once the shards are copied, with something to `wait()` on.
        frozen: Whether to save frozen weights. If not, `load` leaves them as they are.
    """
    engine = engines_of(model, SAVING)[0]
    with engine.context.session.uninterrupted(SAVING):
        return _save(engine, path, model, optimizer, extra, background, frozen)


def _save(
    engine: Engine,
    path: files.StrPath,
    model: nn.Module,
    optimizer: Optimizers,
    extra: Any,
    background: bool,
    frozen: bool,
) -> BackgroundSave | None:
    group = CheckpointGroup(engine.context, SAVING)
    engine.context.shared.device_numbers.compare_now()
    finish_earlier(group)
    job = _Save(group, engine.config.timeout)
    try:
        with group.all_or_none():
            folder = files.as_path(path, SAVING)
            training = TrainingState(model, optimizer, SAVING)
            shared = job.collect(folder, training, extra, frozen)
        job.settle(training, shared)
        job.begin()
        with group.all_or_none():
            if background:
                job.copy()
            else:
                job.write(shown=group.leads)
        if background:
            return BackgroundSave(group, job)
        with group.all_or_none():
            job.commit()
    except BaseException:
        job.close()
        raise
    return None


def obstacle(model: nn.Module, optimizer: Optimizers) -> str | None:
    """Why `save` would refuse these, if it would. Every rank calls this, and it blocks but writes nothing."""
    engine = engines_of(model, SAVING)[0]
    group = CheckpointGroup(engine.context, SAVING)
    cause = None
    try:
        _Save(group, engine.config.timeout).collect(Path(), TrainingState(model, optimizer, SAVING), None)
    except ZeroshardError as error:
        cause = str(error)
    return group.agree(cause, lambda ours, theirs: ours or theirs)


class _Save:
    """One rank's side of one save. `write`, `commit` and `close` need no agreement, so any thread may run them."""

    folder: Path

    def __init__(self, group: CheckpointGroup, timeout: float) -> None:
        self.group = group
        self.timeout = timeout
        self._pending_commit: PendingCommit | None = None
        self._writer: RankWriter | None = None
        self._pieces: list[Piece] = []

    def collect(self, folder: Path, training: TrainingState, extra: Any, frozen: bool = True) -> Collection:
        """List what there is to write, and return what all ranks share. What cannot be saved is refused here."""
        training.count_ignored_as_own()
        training.count_parts_as_parameters()
        left_out = set() if frozen else set(training.frozen())
        training.leave_out(left_out)
        rank = self.group.session.rank
        shared = Collection(rank, writer=0)
        own = Collection(rank, writer=rank, prefix="rank/")
        keys = {}
        for param, name in training.names.items():
            if name in left_out:
                continue
            p = state_of(param)
            stored = param if p is None else p.param
            tree.check_storable(stored, (name,))
            keys[param] = shared.put(stored, ("model", name), p)
        scalers = [engine.scaler for engine in training.engines]
        self._description: dict[str, Any] = {
            "parameters": {name: keys[param] for name, param in training.parameters.items()},
            "optimizers": [optimizers.describe(training, number, shared) for number in range(len(training.optimizers))],
            "scalers": [
                tree.encode(each.state_dict() if isinstance(each, DynamicGradScaler) else None, ("scaler",), shared.put)
                for each in scalers
            ],
            "roundings": [engine.context.tiers.roundings for engine in training.engines],
            "transformers": huggingface.describe(training.bare),
            "tensors": shared.table,
        }
        self._own: dict[str, Any] = {
            "model": {
                training.local_name(name): tree.encode(undistributed(value), ("model", name), own.put)
                for name, value in training.rest.items()
            },
            "random": tree.encode(randomness.capture(training.context.device), ("random",), own.put),
            "extra": tree.encode(extra, ("extra",), own.put),
            "learned": learned.capture(training),
            "tensors": own.table,
        }
        if shares := {name: share for name, share in training.shares.items() if name in training.rest}:
            self._own["experts"] = {
                training.local_name(name): [name, *share.piece, share.is_stacked] for name, share in shares.items()
            }
        if left_out:
            self._description["left out"] = sorted({each for name in left_out for each in training.at_each_place(name)})
        if self.group.stages < len(self.group.groups):
            self._description["stage"] = self.group.stage
        if training.own_names:
            self._description["own parameters"] = list(training.own_names.values())
            self._own["optimizers"] = tree.encode(optimizers.own_state(training), ("optimizers",), own.put)
        self.folder = folder
        self._pieces = shared.pieces + own.pieces
        return shared

    def settle(self, training: TrainingState, shared: Collection) -> None:
        """See that the ranks hold one model, and add the other ranks' experts to the description."""
        session = self.group.session
        firsts = copies.compare(self.group, training, shared, self._description)
        if len(firsts) > 1:
            own = self._description if session.rank in firsts else None
            self._description = session.agree(SAVING, own, _with_experts_of)
        if "experts" in self._own:
            self._description["expert ranks"] = firsts

    def begin(self) -> None:
        """Agree on where it is saved, and open the files."""
        group = self.group
        first = self.group.session.rank == 0
        with group.all_or_none():
            if group.leads:
                self._pending_commit = PendingCommit(self.folder, group.groups, group.world_size)
                self._open(self._pending_commit.save)
        name = group.from_leader(self._pending_commit and self._pending_commit.save)
        others = {str(group.part): self._description} if first and not group.leads else {}
        described = {"0": self._description, **group.agree(others, lambda ours, theirs: ours | theirs)}
        self._descriptions = [described[str(part)] for part in range(len(group.groups))]
        with group.all_or_none():
            if not group.leads:
                check_shared(self.folder, name, group.groups[0][0])
                self._open(name)

    def _open(self, name: str) -> None:
        self._path = self.folder / manifest.file_name(name, self.group.number)
        self._writer = RankWriter(partial(self._path), name, self._pieces, self._own, earlier_mode(self.folder))

    def copy(self) -> None:
        """Let go of the live tensors. Shards that are on disk for lack of memory go straight to the file."""
        assert self._writer is not None
        with progress(f"Copying {self.folder.name}", _nbytes(self._pieces), self.group.leads) as advance:
            for piece in self._pieces:
                if piece.on_disk:
                    self._writer.write(piece, advance)
                else:
                    piece.blocks = [block.to(HOST, copy=True) for block in piece.blocks()].copy
                    advance(piece.nbytes)
        self._pieces = [piece for piece in self._pieces if not piece.on_disk]

    def write(self, shown: bool = False) -> None:
        assert self._writer is not None
        with progress(f"Saving {self.folder.name}", _nbytes(self._pieces), shown) as advance:
            self._pieces.reverse()
            while self._pieces:  # a copy is freed as soon as it is written
                self._writer.write(self._pieces.pop(), advance)
            self._writer.finish()
        # If the file is gone, the leader has given up, and the cause that it reports is the one to hear.
        with files.writing(self._path), contextlib.suppress(FileNotFoundError):
            os.rename(partial(self._path), self._path)

    def commit(self) -> None:
        if self._pending_commit is not None:
            self._pending_commit.await_files(self._is_lost)
            self._pending_commit.commit(self._descriptions)
            self._pending_commit.close()

    def _is_lost(self, rank: int, seconds_without_growth: float) -> bool:
        """A slow disk is no death. But after release() no rank can be asked, and then the file is all there is."""
        has_died = self.group.has_died(rank)
        return seconds_without_growth > self.timeout if has_died is None else has_died

    def cancel(self) -> None:
        if self._pending_commit is not None:
            self._pending_commit.cancel()

    def close(self) -> None:
        """Clear up after a failure."""
        self._pieces = []
        if self._writer is not None:
            self._writer.close()
            files.remove(partial(self._path))
        if self._pending_commit is not None:
            self._pending_commit.close()


def _with_experts_of(ours: dict[str, Any] | None, theirs: dict[str, Any] | None) -> dict[str, Any] | None:
    """Merge two descriptions that differ only in the experts that they have."""
    if ours is None or theirs is None:
        return ours or theirs
    pairs = zip(ours["optimizers"], theirs["optimizers"], strict=True)
    merged = ours | {section: ours[section] | theirs[section] for section in ("parameters", "tensors")}
    return merged | {"optimizers": [one | {"state": one["state"] | other["state"]} for one, other in pairs]}


def _nbytes(pieces: list[Piece]) -> int:
    return sum(piece.nbytes for piece in pieces)
