"""Under a framework, one rank alone may edit or cast a model, as it may under DDP. See Note [Own weights]."""

# Note [Own weights]
# Scripts merge adapters, copy in a moving average, or cast before a save, often on the main process alone. They also
# draw new values with each rank's own seed. A shard can follow none of that. So before an edit the ranks find out
# whether all are making it alike. If they are, it goes to the shards. If not, this rank takes whole values of its own
# for that weight, and edits those. The shards stay as they were, for the other ranks to read.
#
#   - A loaded model's own weights last until `prepare`, which takes the first rank's, as DDP does.
#   - A prepared model's go back to the shards when training goes on, if they are unchanged or alike on every rank.
#     Otherwise the backward pass raises.

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from zeroshard import _compat
from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.control.session import Session
from zeroshard.comm.control.votes import if_alike
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.setup import staging
from zeroshard.errors import ZeroshardError
from zeroshard.frameworks import together
from zeroshard.memory import raw
from zeroshard.tensor import collectives
from zeroshard.tensor.call import Call
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.digest import Digest, DigestVote
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, plain_parameter, view_of, whole
from zeroshard.tensor.storage import ShardedStorage, editing


class _Edits:
    """Asks whether all ranks make an edit alike. Once they have not all come, it stops, since asking takes time."""

    def __init__(self, session: Session, **manner: Any) -> None:
        self._session = session
        self._manner = manner
        self.is_alone = False

    def are_alike(self, targets: Iterable[object], operands: Iterable[object], seed: int = 0) -> bool:
        """`seed` stands for the random numbers that the edit will draw."""
        if self.is_alone:
            return False
        own = [*Digest([*map(str, targets), *operands]).vote(), seed]
        merged = together.merged(self._session, "an edit of a weight", own, _merge_votes, **self._manner)
        numbers, same_targets, same_seed = merged or [None] * 3
        self.is_alone = same_targets is None
        return None not in (numbers, same_targets, same_seed)

    def call_is_alike(self, call: Call) -> bool:
        targets: list[object] = [call.name]
        operands: list[object] = []
        seed = 0
        for leaf in call.leaves:
            if isinstance(leaf, ShardedTensor):
                storage = leaf._sharded_storage
                targets.append((len(targets), storage.shard.key, tuple(leaf.shape), leaf.storage_offset()))
                operands.append(storage.materialized)
            else:
                operands.append(leaf)
        if torch.Tag.nondeterministic_seeded in call.op.tags:
            seed = raw.checksum(_random_state(call))
        return self.are_alike(targets, operands, seed)

    def data_is_alike(self, tensor: ShardedTensor, values: torch.Tensor) -> bool:
        targets = [(tensor._sharded_storage.shard.key, tuple(values.shape), values.dtype)]
        if isinstance(values, ShardedTensor):
            return self.are_alike([*targets, values._sharded_storage.shard.key], [values._sharded_storage.materialized])
        return self.are_alike(targets, [values])


def _merge_votes(ours: Json, theirs: Json) -> Json:
    return [*DigestVote(*ours[:2]).merge(DigestVote(*theirs[:2])), if_alike(ours[2], theirs[2])]


def _random_state(call: Call) -> torch.Tensor:
    given = next((leaf for leaf in call.leaves if isinstance(leaf, torch.Generator)), None)
    device = call.written[0].device
    if given is not None:
        return given.get_state()
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _is_the_scripts(context: ShardContext) -> bool:
    """Whether this is a line of the script, and not of an optimizer, a backward pass or another thread."""
    return context.region is None and not _compat.in_backward() and context.session.on_the_loops_thread()


class LoadedWeights:
    """The `LoneEdits` of a model that was sharded as it loaded, and is not prepared yet."""

    def __init__(self, context: ShardContext) -> None:
        self._context = context
        self._edits = _Edits(context.session)

    def before_edit(self, call: Call) -> None:
        storages = [each for each in call.storages_written if self._is_shared(each)]
        if storages and call.op.namespace not in collectives.NAMESPACES and not self._edits.call_is_alike(call):
            for storage in dict.fromkeys(storages):
                storage.materialize()

    def takes_data(self, tensor: Any, values: torch.Tensor) -> bool:
        if not isinstance(tensor, staging.StagedParameter) or not _is_the_scripts(self._context):
            return False
        if self._is_shared(tensor._sharded_storage) and self._edits.data_is_alike(tensor, values):
            return False
        staging.replace(tensor, _plain(values))
        return True

    def _is_shared(self, storage: ShardedStorage) -> bool:
        return storage.context is self._context and storage.materialized is None and _is_the_scripts(self._context)


@dataclasses.dataclass
class _Own:
    """What is needed to go back to the shards."""

    storage: ShardedStorage
    is_lone: bool  # the other ranks are known not to have made the edit
    sharded: Any = None  # once the parameter object is plain: the prepared parameter that it was
    guard: RemovableHandle | None = None


class OwnWeights(Extension):
    """The `LoneEdits` of a prepared model."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._edits = _Edits(engine.context.session, seconds=together.WHILE_TRAINING)
        self._own: dict[ParamState, _Own] = {}
        self._by_shard = {p.master: p for p in engine.param_states if p.division is None}
        engine.context.lone_edits = self
        engine.extensions.add(self)
        engine.undo.callback(self._forget)

    def _forget(self) -> None:
        """The model is being released, and keeps this rank's weights."""
        self._engine.context.lone_edits = None
        for own in self._own.values():
            if own.guard is not None:
                own.guard.remove()
        self._own = {}

    # Taking a weight

    def _may_take(self) -> bool:
        return _is_the_scripts(self._engine.context) and not self._engine.forward.running

    def before_edit(self, call: Call) -> None:
        masters = [each for each in call.storages_written if each.bucket is not None and each.shard in self._by_shard]
        if not masters or self._engine.context.mesh.size == 1 or call.op.namespace in collectives.NAMESPACES:
            return
        if self._may_take() and not self._edits.call_is_alike(call):
            for storage in dict.fromkeys(masters):
                self._take(storage)
                storage.materialize()

    def takes_data(self, tensor: Any, values: torch.Tensor) -> bool:
        p = state_of(tensor)
        if p is None or p.master not in self._by_shard or not self._may_take():
            return False
        if p not in self._own:
            if _fits(values, tensor) and self._edits.data_is_alike(tensor, values):
                return False
            self._take(tensor._sharded_storage)
        self._make_plain(p, _plain(values))
        return True

    def _take(self, storage: ShardedStorage) -> None:
        p = self._by_shard[storage.shard]
        p.is_own = True
        self._own[p] = _Own(storage, self._edits.is_alone)

    def _make_plain(self, p: ParamState, values: torch.Tensor) -> None:
        """Forward would use the shards of a prepared parameter, so the object itself must become a plain one."""
        own = self._own[p]
        self._engine.forward.invalidate(p.param)
        with _compat.no_torch_function(), torch.inference_mode(False):
            own.sharded = plain_parameter(p.param, values)
            grad, p.param.grad = p.param.grad, None
            if grad is not None and grad.shape == values.shape:
                own.sharded.grad = grad if _fits(values, p.param) else _plain(grad).to(values)
        _compat.swap(p.param, own.sharded)
        own.guard = _compat.accumulation_node(p.param).register_prehook(functools.partial(self._refuse, p))

    # Giving it back

    def before_forward(self, module: nn.Module) -> None:
        if module.training and torch.is_grad_enabled():
            self._give_back([p for p in self._own if p.param.requires_grad])
        for p, own in self._own.items():
            if own.sharded is None:
                self._make_plain(p, self._values(p))

    def before_step(self, optimizer: Optimizer) -> None:
        self._require_shards([p for p in self._own if p.param.requires_grad])

    def before_checkpoint(self) -> None:
        self._require_shards(list(self._own))

    def _require_shards(self, param_states: Sequence[ParamState]) -> None:
        self._give_back(param_states)
        for p in param_states:
            if p.is_own:
                self._refuse(p)

    def _refuse(self, p: ParamState, *grads: object) -> None:
        message = (
            f"{p.name} was cast, resized, or edited on one rank otherwise than on the others, so its shards no longer "
            "hold it. To go on training, make the same edit on every rank, undo the cast, or prepare the model again, "
            "as a new Trainer or accelerator.prepare() does."
        )
        raise self._engine.context.session.fail(message) if self._own[p].is_lone else ZeroshardError(message)

    def _values(self, p: ParamState) -> torch.Tensor:
        own = self._own[p]
        if own.sharded is not None:
            return p.param.detach()
        assert own.storage.materialized is not None
        with _compat.no_torch_function():
            return view_of(p.param, own.storage.materialized, 0).data

    def _give_back(self, candidates: Sequence[ParamState]) -> None:
        self._edits.is_alone = False
        if not candidates:
            return
        with _compat.no_torch_function(), torch.no_grad():
            edited = {}
            for p in sorted(filter(self._could_go_back, candidates), key=lambda p: p.index):
                values = flatten_like(self._values(p), p.like)
                if torch.equal(values, self._in_shards(p)):
                    self._use_shards(p)
                else:
                    edited[p] = values
            if edited and self._edits.are_alike([p.name for p in edited], edited.values()):
                for p, values in edited.items():
                    storage = self._use_shards(p)
                    with editing([storage], "edit", [values]):
                        storage.scatter(0, values)
        self._edits.is_alone = False

    def _could_go_back(self, p: ParamState) -> bool:
        sharded = self._own[p].sharded
        return sharded is None or _fits(p.param, sharded)

    def _in_shards(self, p: ParamState) -> torch.Tensor:
        storage = self._own[p].storage
        own_values, storage.materialized = storage.materialized, None
        try:
            return storage.gather(0, storage.numel)
        finally:
            storage.materialized = own_values

    def _use_shards(self, p: ParamState) -> ShardedStorage:
        own = self._own.pop(p)
        p.is_own = False
        own.storage.materialized = None
        own.storage.bucket = own.storage.owner = p.bucket
        own.storage.edits += 1
        if own.sharded is not None:
            _compat.swap(p.param, own.sharded)
            self._engine.forward.invalidate(p.param)
            p.param.requires_grad_(own.sharded.requires_grad)
            p.param.grad = own.sharded.grad
        return own.storage


def _fits(values: torch.Tensor, param: torch.Tensor) -> bool:
    return (values.shape, values.dtype, values.device) == (param.shape, param.dtype, param.device)


def _plain(values: torch.Tensor) -> torch.Tensor:
    return whole(values) if isinstance(values, ShardedTensor) else values.detach()
