"""Weights and gradients are ordinary tensors."""

import copy
import io
import pickle
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.compare import FP32, same_everywhere
from support.models import loss_of, mlp, prepared, train
from support.on_device import arange, empty, eye, ones, tensor
from support.paths import marked, not_simulated
from torch import nn
from torch.nn import functional as F

from zeroshard.comm.server import Server

pytestmark = pytest.mark.ranks(2)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "index": lambda w: (w[3], w[-1, 2].item(), w[::2, 1:], w[tensor([4, 1])], w[..., None], list(w)[2], w[:0]),
    "mask": lambda w: w[arange(17) % 3 == 0],
    "reduce": lambda w: (w.mean(), w.std(), w.abs().max(), w.sum(0), w.min(), w.median(), torch.quantile(w, 0.3)),
    "norm": lambda w: (w.norm(), w.norm(1), w.norm(dim=1), w.norm(float("inf")), torch.linalg.matrix_norm(w, 2)),
    "list norms": lambda w: (torch._foreach_norm([w, w[1]]), nn.utils.get_total_norm([w], 3.0), w.t().norm()),
    "views": lambda w: (w.T, w.view(-1)[7:30], w.t().reshape(-1), w.chunk(2), w.diagonal(), w.expand(2, -1, -1)),
    "algebra": lambda w: (w @ w.T, torch.linalg.svdvals(w), torch.einsum("ij,ij", w, w), torch.cat([w, w]), -w, 1 - w),
    "convert": lambda w: (w.double(), w.cpu(), w.tolist(), w.clone(), w.to("meta").shape),
    "sparse": lambda w: w.to_sparse().to_dense(),
    "forced numpy": lambda w: w.numpy(force=True).copy(),
    "numpy": lambda w: (w.detach().numpy().copy(), np.array(w.data), torch.from_dlpack(w.detach())),
    "construct": lambda w: (tensor(w.tolist()), torch.as_tensor(w), torch.asarray(w.detach(), copy=True)),
    "like": lambda w: (torch.zeros_like(w), w.new_ones(2), w.new_tensor([1.0]), w.new(2).zero_(), torch.randn_like(w)),
    "tests": lambda w: (
        w.isnan().any(),
        torch.equal(w, w),
        torch.allclose(w, w + 1),
        bool(w[0, 0]),
        float(w[0, 0].data),
    ),
    "metadata": lambda w: (w.shape, w.stride(), w.nbytes, w.is_leaf, len(w), w.is_contiguous(), w.dtype.itemsize),
    "copies": lambda w: (copy.deepcopy(w), copy.copy(w), pickle.loads(pickle.dumps(w)), saved(w), saved(w.data)),
    "parameter": lambda w: (nn.Parameter(w.data.clone()), nn.Parameter(w.detach()), torch.autograd.Variable(w.data)),
    "bits": lambda w: w.detach().view(torch.int32).clone().view(torch.float32),
    "write out": lambda w: (empty(17, 5).copy_(w), torch.add(w.data, 1, out=empty(0)), ones(5) + w),
    "storage": lambda w: (w.untyped_storage().nbytes() >= w.nbytes, w.is_pinned(), w.is_shared() in (True, False)),
}


def snapshot(value):
    if isinstance(value, list | tuple):
        return [snapshot(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("read", marked(READS, not_simulated("the simulator has no such tensors"), "sparse", "numpy"))
def test_one_rank_alone_reads(read):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        train(run, model, optimizer, steps=1)
        run.backward(loss_of(run, model))
        weight = model[0].weight
        seen = snapshot([READS[read](weight), READS[read](weight.grad)]) if run.rank == 1 else None
        optimizer.step()
        return seen

    same_everywhere(loop, [{"stage": 3}])


def test_printing_shows_the_values():
    def loop(run):
        model, _ = prepared(run, mlp())
        weight = model[0].weight
        return list(f"{weight} {weight.data} {weight[0, 0]:.3f} {weight.data[1]!r} {model}".encode())

    same_everywhere(loop, FP32)


def keep_and_restore(w):
    kept = w.data
    w.data = w.data * 2
    w.data = kept + 0.5 * w.data


def swap_rows(w):
    w[[0, 9]] = w[[9, 0]]


def augmented(w):
    w += 0.1
    w.data *= 0.9
    w[2:12] -= 0.05
    w.data[:, 1] /= 2


def stale_view(w):
    row = w.detach()[8]
    w.mul_(0.5)
    w[0].copy_(row)


EDITS = {
    "pointwise": lambda w: w.mul_(0.9).add_(0.01).clamp_(-0.3, 0.3).lerp_(ones(5), 0.1),
    "data": lambda w: w.data.sub_(w.data.mean(1, keepdim=True)),
    "rebind": keep_and_restore,
    "item": lambda w: (w.__setitem__((3, 1), 0.5), w.data.__setitem__(slice(5, 12), ones(5) / 7)),
    "mask": lambda w: (w.__setitem__(arange(85).view(17, 5) % 3 == 0, 0), w.masked_fill_(w > 9, 1)),
    "rows": swap_rows,
    "augmented": augmented,
    "views": lambda w: (w.t()[1].zero_(), w.view(-1)[::7].neg_(), w.diagonal().fill_(0.2), w.chunk(3)[1].mul_(0.5)),
    "earlier view": stale_view,
    "random": lambda w: (
        nn.init.kaiming_uniform_(w),
        nn.init.trunc_normal_(w[3:], std=0.2),
        w.add_(torch.rand_like(w)),
    ),
    "whole": lambda w: (nn.init.orthogonal_(w), w.renorm_(2, 0, 0.5), w.tril_(), w.addmm_(w * 1, eye(5))),
    "index": lambda w: w.index_add_(0, tensor([1, 1, 16]), ones(3, 5), alpha=0.1),
    "out": lambda w: (torch.mul(w, 0.5, out=w), torch.mm(w.clone(), eye(5).flip(0), out=w), nn.init.eye_(w[:3])),
    "foreach": lambda w: (torch._foreach_mul_([w], 0.5), torch._foreach_add_([w[0], w[9]], [ones(5)] * 2)),
    "bits": lambda w: w.data.view(torch.int32).bitwise_and_(0x7FFFFFFF),
    "collectives": lambda w: (dist.all_reduce(w.data), w.div_(2), dist.broadcast(w, 1), dist.all_reduce(w[2])),
    "asynchronous": lambda w: (dist.all_reduce(w, async_op=True).wait(), w.div_(4)),
    "gathering": lambda w: (dist.all_gather(parts := [empty(17, 5) for _ in range(2)], w), w.add_(parts[1])),
    "scattering": lambda w: (
        dist.scatter(part := empty(8, 5), list(w[:16].chunk(2)) if dist.get_rank() == 0 else None),
        dist.all_reduce(part),
        w[:8].add_(part),
    ),
    "functions": lambda w: (F.relu(w, inplace=True), F.normalize(w + 1, out=w), torch.clamp_(w, max=0.4)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_weights_and_gradients(edit):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        for target in (lambda: model[0].weight, lambda: model[0].weight.grad):
            run.backward(loss_of(run, model))
            with torch.no_grad():
                EDITS[edit](target())
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return norm, train(run, model, optimizer, steps=1)

    same_everywhere(loop, [{"stage": 0}, {"stage": 2}, {"stage": 3}][sorted(EDITS).index(edit) % 3 :][:1])


@pytest.mark.parametrize("edit", sorted(EDITS.keys() - {"bits"}))
def test_edits_within_forward(edit):
    class Edited(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                EDITS[edit](self.weight)
            return super().forward(x)

    def loop(run):
        return train(run, *prepared(run, nn.Sequential(Edited(5, 17), nn.Tanh(), nn.Linear(17, 2))), steps=2)

    narrow = [{"stage": 2, "precision": "bf16"}] if edit in ("pointwise", "rebind", "item", "views", "out") else []
    same_everywhere(loop, [{"stage": 3}, *narrow])


def test_a_fast_ranks_edit_within_forward_does_not_reach_a_slow_ranks_reads():
    """Below stage 3 in fp32, what forward computes with is the master itself."""

    class Edited(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.add_(0.1)
            return super().forward(x)

    def late(*args):
        time.sleep(0.1 * dist.get_rank())
        return read(*args)

    def loop(run):
        model, _ = prepared(run, Edited(5, 17))
        model.weight.data.mul_(0.5)
        time.sleep(0.1 * run.rank)
        return model.weight.detach().norm(), model(run.randn(2, 5))

    read = Server.read
    with mock.patch.object(Server, "read", late):
        same_everywhere(loop, [{"stage": 2}])


def test_flat_vectors_of_weights_and_gradients():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        run.backward(loss_of(run, model))
        flat = nn.utils.parameters_to_vector(model.parameters())
        grads = nn.utils.parameters_to_vector(p.grad for p in model.parameters())
        nn.utils.vector_to_parameters(flat.detach() - 0.1 * grads, model.parameters())
        return train(run, model, optimizer)

    same_everywhere(loop)


def test_gradients_assigned_kept_and_cleared():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        first, second, last = model[0], model[2], model[4]
        run.backward(loss_of(run, model))
        kept = [p.grad for p in model.parameters()]
        model.zero_grad()
        run.backward(loss_of(run, model))
        first.weight.grad = first.weight.grad * 2 + kept[0]
        first.bias.grad = kept[1]
        second.weight.grad.data = second.weight.grad.data.clamp(-0.1, 0.1)
        second.bias.grad = None
        del last.bias.grad
        last.weight.grad = last.weight.grad.detach()
        nn.utils.clip_grad_value_(model.parameters(), 0.2)
        optimizer.step()
        run.backward(loss_of(run, model))
        optimizer.step()
        return snapshot([kept[0], *(p.grad for p in model.parameters())])

    same_everywhere(loop)


def test_gradients_put_back_after_zero_grad():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        run.backward(loss_of(run, model))
        kept = [p.grad for p in model.parameters()]
        optimizer.zero_grad()
        for param, grad in zip(model.parameters(), kept, strict=True):
            param.grad = grad
        run.backward(loss_of(run, model))
        optimizer.step()

    same_everywhere(loop)


def test_descent_by_hand():
    def loop(run):
        model, _ = run.prepare(mlp())
        for _ in range(2):
            run.backward(loss_of(run, model))
            with torch.no_grad():
                for param in model.parameters():
                    param -= 0.1 * param.grad
                    param.data.add_(param.grad, alpha=-0.1)
                    param.grad.zero_()

    same_everywhere(loop)


def test_two_weights_swap_their_data():
    def loop(run):
        model, optimizer = prepared(run, nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 2)))
        first, second = model[0].weight, model[1].weight
        first.data, second.data = second.data, first.data
        return train(run, model, optimizer)

    same_everywhere(loop)


def test_a_backup_by_alias_is_restored():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        shadow = [p.data.clone() for p in model.parameters()]
        train(run, model, optimizer, steps=1)
        backup = [p.data for p in model.parameters()]
        for param, values in zip(model.parameters(), shadow, strict=True):
            param.data = values
        seen = loss_of(run, model).detach()
        for param, values in zip(model.parameters(), backup, strict=True):
            param.data = values
        return seen, train(run, model, optimizer)

    same_everywhere(loop)


def test_attributes_set_on_a_weight_within_forward_last():
    class Binary(nn.Linear):
        def forward(self, x):
            if not hasattr(self.weight, "real_values"):
                self.weight.real_values = self.weight.data.clone()
            self.weight.data = self.weight.real_values.sign() / 4
            return super().forward(x)

    def loop(run):
        model, optimizer = prepared(run, nn.Sequential(Binary(5, 7), nn.Linear(7, 2)))
        for _ in range(3):
            run.backward(loss_of(run, model))
            weight = model[0].weight
            weight.data.copy_(weight.real_values)
            optimizer.step()
            weight.real_values.copy_(weight.data.clamp_(-1, 1))
        return weight.real_values

    same_everywhere(loop, FP32)


def test_a_module_freezes_its_weight_and_reads_its_gradient():
    class Curious(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.weight.requires_grad = self.calls != 2
            self.bias.requires_grad_(self.calls != 3)
            grad = self.weight.grad
            self.seen += [grad is None or grad.norm()]
            return super().forward(x)

    def loop(run):
        model, optimizer = prepared(run, nn.Sequential(Curious(5, 7), nn.Linear(7, 2)))
        model[0].calls, model[0].seen = 0, []
        for _ in range(4):
            run.backward(loss_of(run, model))
            optimizer.step()
        return model[0].seen

    same_everywhere(loop)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_evaluation_reads_and_edits_without_gradients(mode):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        seen = []
        for _ in range(2):
            with mode():
                weight = model[0].weight
                seen += [loss_of(run, model), weight.t().reshape(-1).clone(), weight.norm(), weight.to(torch.float64)]
                seen += [F.linear(ones(5), weight), model.state_dict()["0.bias"].clone()]
                weight.mul_(0.9)
                weight[1].zero_()
                weight.data.add_(0.01)
                model.load_state_dict(model.state_dict())
            seen += train(run, model, optimizer, steps=1)
        return seen

    same_everywhere(loop)
