"""The `recompute` option: keep each block's inputs, and run it again in backward. See Note [Replays]."""

# Note [Replays]
# A block's first run makes the graph, and then lets go of the tensors that it saved. When backward asks for one, the
# block runs again, as far as the last of them. Three things make that replay exact, or an error.
#
# 1. It runs within a snapshot of the block's state, arguments and random generators. See Note [Snapshots].
# 2. If the first run has done what no snapshot can undo, such as to edit a weight, it keeps its tensors after all.
# 3. What lies out of a snapshot's reach, such as a class attribute, shows in samples of the two runs' tensors.
#
# torch's own checkpoint drops each tensor as it is saved, and so allows neither of the last two.

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from zeroshard import _compat, _patches
from zeroshard.engine import attachments
from zeroshard.engine.options.offloaded_inputs import OffloadedInputs, Offloader
from zeroshard.engine.options.samples import Sample
from zeroshard.engine.options.snapshot import Snapshot
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.layout.choice import Activations
from zeroshard.process import randomness

_EDITED = "modified by an inplace operation"  # as autograd says it
_CHECKPOINT = "torch.utils.checkpoint"


class Watcher(Protocol):
    """Hears of each first run of a block."""

    def before_call(self) -> object: ...

    def after_call(self, block: Block, before: object, inputs: list[torch.Tensor], saved: list[torch.Tensor]) -> None:
        """`before` is what `before_call` returned, and `saved` is what recomputing spares."""


@dataclass(eq=False)
class Block:
    """A module that may be recomputed. A budget changes `activations` and `watcher` between its calls."""

    name: str
    module: nn.Module
    forward: Callable[..., Any]  # its own
    activations: Activations
    is_automatic: bool
    all_blocks: list[nn.Module]
    keeps_noise: bool  # RReLU saves its noise before it draws that, and in evaluation never does
    offloader: Offloader | None  # None on the CPU
    watcher: Watcher | None = None


def install(
    model: nn.Module, units: Sequence[type] | None, option: bool | str, device: torch.device, undo: contextlib.ExitStack
) -> list[Block]:
    """Wrap the `forward` of each of the model's blocks, for this value of the `recompute` option."""
    names = {module: name for name, module in model.named_modules()}
    modules = list(dict.fromkeys(blocks_of(model, units)))
    activations = Activations.RECOMPUTE if option is True else Activations.OFFLOAD
    is_automatic = option == "auto"
    offloader = Offloader(device, is_optional=is_automatic) if device.type != "cpu" and option is not True else None
    _patches.never_compile_by_itself(_forward)
    forward_or_first_run = torch.compiler.disable(_forward, recursive=False)  # nor as a part of its caller
    blocks = []
    for module in modules:
        keeps_noise = any(isinstance(inner, nn.RReLU) for inner in module.modules())
        block = Block(names[module], module, module.forward, activations, is_automatic, modules, keeps_noise, offloader)
        forward = attachments.Attachment(
            functools.partial(forward_or_first_run, block), attachments.own_forward(module)
        )
        attachments.attach(undo, module, "forward", forward)
        blocks.append(block)
    return blocks


def blocks_of(model: nn.Module, units: Sequence[type] | None) -> Iterator[nn.Module]:
    return _blocks(model, tuple(units or ()), top=True)


def _blocks(module: nn.Module, units: tuple[type, ...], top: bool = False) -> Iterator[nn.Module]:
    """The user's units; or else the members of the outermost lists, or failing those the model's children."""
    if units and isinstance(module, units) and not top:
        yield module
        return
    listed = not units and isinstance(module, nn.ModuleList | nn.Sequential)
    has_list = any(isinstance(inner, nn.ModuleList | nn.Sequential) for inner in module.modules())
    for child in module.children():
        has_forward = type(child).forward is not nn.Module.forward or "forward" in vars(child)  # if it is compiled
        runs = has_forward and next(child.parameters(), None) is not None
        if runs and (listed or (top and not units and not has_list)) and not _holds_a_stack(child):
            yield child
        else:
            yield from _blocks(child, units)


def _holds_a_stack(module: nn.Module) -> bool:
    """Whether this is itself a list of blocks of one class, such as a stage of a ResNet."""
    kinds = {type(child) for child in module.children()}
    alike = isinstance(module, nn.Sequential) and len(module) > 1 and len(kinds) == 1
    return alike and next(module[0].children(), None) is not None  # type: ignore[index]


def _forward(block: Block, /, *args: Any, **kwargs: Any) -> Any:
    if block.activations is Activations.KEEP or not torch.is_grad_enabled():
        return block.forward(*args, **kwargs)
    return _first_run(block, _compat.running_compiler(), args, kwargs)


@_compat.never_compiled
def _first_run(block: Block, compiler: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Our own code is never compiled. If the block is within torch.compile, both of its runs are, into one graph."""
    forward = functools.partial(_compat.call_under_compiler, compiler, block.forward) if compiler else block.forward
    if block.is_automatic and _is_checkpointed():
        return forward(*args, **kwargs)
    return _Call(block, forward, [*args, *kwargs.values()], list(kwargs)).run(args, kwargs)


def _is_checkpointed() -> bool:
    """Say whether one of torch's checkpoints is around this call, as a framework puts there, or is replaying it."""
    hooks = _compat.saving_hooks()
    return _compat.in_backward() or (hooks is not None and getattr(hooks[0], "__module__", "") == _CHECKPOINT)


class _Saved:
    """What autograd holds for one saved tensor."""

    __slots__ = ("__weakref__", "requires_grad", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        with _compat.no_torch_function():
            self.tensor: torch.Tensor | None = tensor.detach()
            self.requires_grad = tensor.requires_grad
            self.version: int | None = _compat.version_of(tensor)  # None once it is left to the replay


class _Inputs(torch.autograd.Function):
    """A node that only saves a block's inputs, so that the hooks around the block decide where they wait."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        return anchor.detach()


class _HasSavedAll(Exception):
    """Ends a replay, whose further operations backward does not need."""


class _Replay:
    """Collects the first `count` tensors that a replay saves."""

    def __init__(self, name: str, count: int) -> None:
        self._name = name
        self._count = count
        self.tensors: list[torch.Tensor] = []

    @_compat.never_compiled
    def pack(self, tensor: torch.Tensor) -> int:
        with _compat.no_torch_function():
            self.tensors.append(tensor.detach())
        if len(self.tensors) >= self._count:
            raise _HasSavedAll
        return len(self.tensors) - 1

    def unpack(self, place: int) -> torch.Tensor:
        """For a backward pass within the block."""
        if not self.tensors:
            raise ZeroshardError(
                f"This backward pass has reached a tensor that {self._name} left outside itself when it was "
                "recomputed. Keep such tensors in an attribute, or return them."
            )
        return self.tensors[place]


class _Call:
    """One call of a block. Its graph keeps this alive, by the hooks on its saved tensors."""

    def __init__(self, block: Block, forward: Callable[..., Any], values: list[Any], keywords: list[str]) -> None:
        self._block = block
        self._forward = forward
        self._keywords = keywords
        self._saved: list[weakref.ref[_Saved]] = []  # in order
        self._dropped: list[int] = []  # which of them a replay must bring back

        tensors = (value for value in values if isinstance(value, torch.Tensor))
        self._device = next(itertools.chain(block.module.parameters(), tensors), torch.empty(0)).device
        self._default_device = torch.get_default_device()
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled())
            for kind in {"cpu", self._device.type}
        ]

        self._offloader = block.offloader if block.activations is Activations.OFFLOAD else None
        self._trains = {at: value.requires_grad for at, value in enumerate(values) if self._is_input(value)}
        others = [None if at in self._trains else value for at, value in enumerate(values)]
        self._snapshot = Snapshot(block.module, others, left_alone=block.all_blocks)

    def _is_input(self, value: object) -> bool:
        """Whether an argument waits as a saved tensor. The snapshot has the rest."""
        if not isinstance(value, torch.Tensor) or value.is_inference():
            return False
        return value.requires_grad or (self._offloader is not None and not value.is_cpu)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = [*args, *kwargs.values()]
        inputs = [values[at] for at in self._trains]
        versions = list(map(_compat.version_of, inputs))
        offloaded = None if self._offloader is None else OffloadedInputs(self._offloader)
        with contextlib.nullcontext() if offloaded is None else offloaded.hooks():
            self._inputs: Any = _Inputs.apply(torch.empty(0, device="cpu", requires_grad=True), inputs)
        if offloaded is not None:
            offloaded.send()

        watcher = self._block.watcher
        before = None if watcher is None else watcher.before_call()
        random_state = randomness.capture(self._device)
        with saved_tensors_hooks(self._pack, self._unpack):
            output = self._forward(*args, **kwargs)
        # Another thread may be drawing from a generator that the block leaves alone, and must not be set back.
        self._random_state = randomness.of_those_that_moved(random_state, self._device)

        with _compat.no_torch_function(), _compat.unobserved(), torch.no_grad():
            dropped = self._to_drop()
            has_kept_inputs = versions == list(map(_compat.version_of, inputs))
            is_exact = self._snapshot.seal() and has_kept_inputs
            if watcher is not None:
                spared = [saved.tensor for saved in dropped.values()] if is_exact else []
                watcher.after_call(self._block, before, inputs, spared)
            if not is_exact:
                self._keep("edits a weight, an input or a large argument in place")
            elif self._snapshot.has_iterator:
                self._keep("holds an iterator, which cannot be set back")
            else:
                self._drop(dropped)
        return output

    def _to_drop(self) -> dict[int, Any]:
        """Not the block's own state, which is there anyway, nor a tensor whose edit backward must report."""
        dropped = {}
        for place, reference in enumerate(self._saved):
            saved: Any = reference()
            if saved is None or self._snapshot.has_copied(saved.tensor):
                continue
            if self._block.keeps_noise and not saved.requires_grad:
                continue
            if _compat.version_of(saved.tensor) == saved.version:
                dropped[place] = saved
        return dropped

    def _drop(self, dropped: dict[int, Any]) -> None:
        self._dropped = list(dropped)
        self._sample = Sample([saved.tensor for saved in dropped.values()])
        for saved in dropped.values():
            saved.tensor = None
            saved.version = None

    def _keep(self, reason: str) -> None:
        del self._snapshot, self._inputs
        warnings.warn(
            f"A {type(self._block.module).__name__} {reason}. Such a call cannot be replayed, so it keeps its "
            "activations in spite of `recompute`.",
            ZeroshardWarning,
            stacklevel=1,
        )

    @_compat.never_compiled
    def _pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor)
        self._saved.append(weakref.ref(saved))
        return saved

    @_compat.never_compiled
    def _unpack(self, saved: _Saved) -> torch.Tensor:
        if saved.tensor is None:
            self._replay()
        tensor = saved.tensor
        assert tensor is not None
        if saved.version is None:
            saved.tensor = None  # a graph that is retained must not keep it
        elif _compat.version_of(tensor) != saved.version:  # autograd leaves this check to whoever installs hooks
            raise RuntimeError(
                f"one of the variables needed for gradient computation has been {_EDITED}: a tensor of shape "
                f"{list(tensor.shape)} is at version {_compat.version_of(tensor)}; expected version {saved.version}."
            )
        return tensor

    def _replay(self) -> None:
        inputs = self._unpack_inputs()
        replay = _Replay(self._block.name, count=self._dropped[-1] + 1)
        hooks = saved_tensors_hooks(replay.pack, replay.unpack)
        try:
            with self._as_at_first() as values, hooks, contextlib.suppress(_HasSavedAll):
                for (at, trains), tensor in zip(self._trains.items(), inputs, strict=True):
                    is_weight = isinstance(tensor, nn.Parameter)
                    values[at] = tensor if is_weight else tensor.detach().requires_grad_(trains)
                count = len(values) - len(self._keywords)
                self._forward(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))
            self._hand_over(replay.tensors)
        finally:
            replay.tensors.clear()

    def _unpack_inputs(self) -> Sequence[torch.Tensor]:
        try:
            if not self._snapshot.is_outdated():
                return self._inputs.grad_fn.saved_tensors
        except RuntimeError as error:
            if _EDITED not in str(error):
                raise
        raise ZeroshardError(
            f"A weight or an argument of {self._block.name} has been {_EDITED} since its forward pass, so `recompute` "
            "cannot replay that. Edit it after backward, or edit a clone."
        )

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[list[Any]]:
        """Within it, the block finds what its first run found. It gives the arguments that are not inputs."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(randomness.set_to(self._random_state, self._device))
            values = stack.enter_context(self._snapshot.restored())
            stack.enter_context(torch.enable_grad())
            for autocast in self._autocasts:
                stack.enter_context(torch.autocast(*autocast))
            if self._default_device != torch.get_default_device():
                stack.enter_context(self._default_device)
            _enter_unit(self._block.module, stack)
            yield values

    def _hand_over(self, tensors: list[torch.Tensor]) -> None:
        refuse = functools.partial(_refuse_replay, self._block.name)
        if len(tensors) <= self._dropped[-1]:
            refuse()
        with _compat.no_torch_function(), _compat.unobserved(), torch.no_grad():
            Sample([tensors[place] for place in self._dropped]).compare(self._sample, refuse)
        for place in self._dropped:
            if (saved := self._saved[place]()) is not None:
                saved.tensor = tensors[place]


def _enter_unit(module: nn.Module, stack: contextlib.ExitStack) -> None:
    """Run the engine's hooks, so that the block computes with views again. The user's lie outside the replay."""
    before, after = _compat.forward_hooks(module)
    for hook in after:
        if isinstance(hook, attachments.Attachment):
            stack.callback(hook, module, (), None)
    for hook in before:
        if isinstance(hook, attachments.Attachment):
            hook(module, ())


def _refuse_replay(name: str) -> None:
    raise ZeroshardError(
        f"When {name} was recomputed it gave other values than in forward, so the gradients are wrong. It depends on "
        "something that has changed since, such as a class attribute or a context manager. Keep that in an "
        "attribute of the block, pass it as an argument, or turn `recompute` off."
    )
