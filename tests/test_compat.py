"""The questions that only the Python stack or a count of references can answer. A change in torch fails one here."""

import pytest
import torch
from torch import nn

from zeroshard import _compat


def asking_on(method, question, answers):
    """A tensor whose `method` notes the answer to `question`."""

    def ask(self, *args, **kwargs):
        answers.append(question())
        return getattr(torch.Tensor, method)(self, *args, **kwargs)

    return torch.ones(2).as_subclass(type("Asking", (torch.Tensor,), {method: ask}))


@pytest.mark.parametrize("question", [_compat.called_by_torch, _compat.called_by_parameter_constructor])
def test_a_method_knows_that_the_parameter_constructor_called_it(question):
    answers = []
    tensor = asking_on("detach", question, answers)
    tensor.detach()
    nn.Parameter(tensor)
    assert answers == [False, True]


def test_stock_clipping_is_recognised():
    answers = []

    def parameters():
        answers.append(_compat.in_stock_clipping())
        param = nn.Parameter(torch.ones(2))
        param.grad = torch.ones(2)
        yield param

    list(parameters())
    nn.utils.clip_grad_norm_(parameters(), 1.0)
    assert answers == [False, True]


def test_a_step_by_a_grad_scaler_is_recognised():
    answers = []
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2))], lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: answers.append(_compat.in_method_of(torch.amp.GradScaler)))
    optimizer.step()
    torch.amp.GradScaler("cpu", enabled=False).step(optimizer)
    assert answers == [False, True]


def test_calls_of_a_module_are_counted():
    answers = []
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda *_: answers.append(_compat.calls_running(layer)))
    layer(torch.ones(1))
    assert (answers, _compat.calls_running(layer)) == ([1], 0)


def test_a_conversion_of_a_module_is_recognised():
    answers = []
    module = nn.Module()
    module.register_buffer("values", asking_on("double", _compat.in_module_conversion, answers))
    module.values.double()
    module.double()
    assert answers == [False, True]


def test_compiled_modules_and_callers_are_recognised():
    layer = nn.Linear(2, 2)
    assert not _compat.is_compiled(layer)
    ask = torch.compiler.disable(lambda: _compat.is_compiled(None))
    assert torch.compile(lambda: ask(), backend="eager")()
    layer.compile(backend="eager")
    assert _compat.is_compiled(nn.Sequential(layer))


def test_aliases_and_references_are_counted():
    base = torch.ones(4)
    assert not _compat.has_aliases(base)
    views = [base[:2]]
    assert _compat.has_aliases(base)
    at_first = _compat.references_to(base, views)
    for hold in (lambda view: view, lambda view: view[:1]):
        held = hold(views[0])
        assert _compat.references_to(base, views) > at_first
        del held
        assert _compat.references_to(base, views) == at_first
