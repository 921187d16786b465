"""The questions that only torch's internals can answer. A change in torch fails one here."""

import torch
from torch import nn

from zeroshard import _compat, _patches


def asking_on(method, question, answers):
    """A tensor whose `method` notes the answer to `question`."""

    def ask(self, *args, **kwargs):
        answers.append(question())
        return getattr(torch.Tensor, method)(self, *args, **kwargs)

    return torch.ones(2).as_subclass(type("Asking", (torch.Tensor,), {method: ask}))


def test_clipping_is_noted_under_the_names_that_were_imported_before():
    class Asking(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.linalg.vector_norm:
                answers.append(_patches.running.clipping)
            with _compat.no_torch_function():
                return func(*args, **kwargs or {})

    answers, measure = [], nn.utils.get_total_norm
    _patches.note_clipping()
    values = torch.ones(4).as_subclass(Asking)
    assert torch.linalg.vector_norm(values) == measure([values]) == 2
    assert answers == [False, True]


def test_calls_of_a_module_are_counted():
    answers = []
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda *_: answers.append(_compat.calls_running(layer)))
    layer(torch.ones(1))
    assert (answers, _compat.calls_running(layer)) == ([1], 0)


def test_a_conversion_of_a_module_is_recognised():
    _patches.note_conversions()
    answers = []
    module = nn.Module()
    module.register_buffer("values", asking_on("double", lambda: _patches.running.conversion, answers))
    module.values.double()
    module.double()
    assert answers == [False, True]


def test_aliases_are_counted():
    base = torch.ones(4)
    assert not _compat.is_shared(base) and not _compat.has_aliases(base)
    view = base[:2]
    assert _compat.has_aliases(base) and _compat.is_shared(view)
