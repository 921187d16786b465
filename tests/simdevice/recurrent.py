"""LSTM and GRU cells. On an accelerator torch calls fused ones, which have no CPU kernel to borrow."""

import torch

_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    # Above autograd, which then differentiates the operations within them.
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "PrivateUse1")
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "PrivateUse1")


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    _check_one_dtype(from_input, from_hidden, cell, input_bias, hidden_bias)
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    entry, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + entry.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    _check_one_dtype(from_input, from_hidden, hidden, input_bias, hidden_bias)
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), new


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _check_one_dtype(*tensors):
    if len({tensor.dtype for tensor in tensors if tensor is not None}) > 1:
        raise RuntimeError("a fused recurrent cell expected all tensors to have one dtype, as on CUDA")
