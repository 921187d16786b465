"""The state of the running backward pass, which may reach several models. backward.py begins and finishes it."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable

from zeroshard import _compat, scaler
from zeroshard.comm.control.session import Session
from zeroshard.engine.reducer import Reducer
from zeroshard.process import states


class BackwardState(enum.Enum):
    IDLE = enum.auto()
    RUNNING = enum.auto()  # from the first gradient on
    FAILED = enum.auto()  # it raised. Autograd does not tell us, so the next thing that the rank does finds out


_TRANSITIONS = {
    BackwardState.IDLE: (BackwardState.RUNNING,),
    BackwardState.RUNNING: (BackwardState.IDLE, BackwardState.FAILED),
    BackwardState.FAILED: (BackwardState.IDLE,),
}


class BackwardPass:
    """One process group's. Only a pass that averages counts, so not one under `no_sync`.

    Args:
        finish: What autograd calls when the pass ends.
        finish_if_raised: What the session calls before the rank next reads or agrees, in case autograd never does.
    """

    def __init__(self, session: Session, finish: Callable[[], None], finish_if_raised: Callable[[], None]) -> None:
        self.state = BackwardState.IDLE
        self.count = 0  # of the passes so far
        self.loss_scale = 1.0
        self.reached: dict[int, Reducer] = {}  # the models that it reduces, by serial
        self.with_gradients: set[int] = set()  # those among them to which this rank has brought one
        self.only_averages = False  # whether it is no pass of autograd's, and averages what earlier ones have left
        self.is_flushing = False  # whether it is over, but is still sending what is left
        # A weak reference to autograd's callback. Autograd holds the only strong one, and drops it if the pass raises.
        self.callback: Callable[[], object] = lambda: None
        self.finish_if_raised = finish_if_raised
        self._finish = finish
        self._session = session

    def transition(self, state: BackwardState) -> None:
        self.state = states.transition("backward", self.state, state, _TRANSITIONS)
        if state is BackwardState.RUNNING:
            self._session.pending[self] = self.finish_if_raised
        else:
            self._session.pending.pop(self, None)
            self.callback = lambda: None

    def begin(self, loss_scale: float, only_averages: bool = False) -> None:
        """Begin a pass whose gradients are `loss_scale` times too large."""
        self.transition(BackwardState.RUNNING)
        self.count += 1
        self.loss_scale = loss_scale
        self.only_averages = only_averages
        self.with_gradients = set()

    def include(self, reducer: Reducer) -> None:
        """Add a model to the pass, and begin that if none is running.

        It happens at the model's first gradient, or earlier if the other ranks are reducing the model's gradients.
        """
        if self.state is BackwardState.IDLE and not self.is_flushing:
            self.begin(scaler.backward_scale())
            if _compat.in_backward():  # otherwise the pass has raised already
                count = self.count

                def on_end() -> None:
                    if self.count == count and self.state is BackwardState.RUNNING:
                        self._finish()

                self.callback = weakref.ref(on_end)
                _compat.after_backward(on_end)
        if reducer.serial not in self.reached:
            self.reached[reducer.serial] = reducer
            reducer.begin(self.loss_scale)
