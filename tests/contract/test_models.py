"""Several models, copies of them, their state, and undoing `prepare`."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
from support.compare import NARROW, same_everywhere
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.on_device import arange, eye, ones, zeros
from support.oracle import ShardedRun
from support.paths import DEVICE, ON_DEVICE
from torch import nn
from torch.nn import functional as F
from torch.optim import swa_utils

import zeroshard

pytestmark = pytest.mark.ranks(2)


def saved(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("holder", ["two models", "one container"])
def test_gan(holder):
    def loop(run):
        generator, critic = mlp(3, 5), mlp(5, 1)
        for model in (generator, critic) if holder == "two models" else [nn.ModuleList([generator, critic])]:
            run.prepare(model)
        for_generator, for_critic = adamw(generator.parameters(), lr=0.005), sgd(critic.parameters())
        for freeze in (False, True):
            fake = generator(run.randn(4, 3))
            for_critic.zero_grad()
            run.backward(F.softplus(-critic(run.randn(4, 5))).mean())
            run.backward(F.softplus(critic(fake.detach())).mean())
            for_critic.step()
            for_generator.zero_grad()
            critic.requires_grad_(not freeze)
            run.backward(F.softplus(-critic(fake)).mean())
            for_generator.step()

    same_everywhere(loop)


def test_one_optimizer_over_models_at_different_stages():
    def loop(run):
        encoder, _ = run.prepare(mlp(5, 5), stage=2)
        head = mlp()
        head, optimizer = run.prepare(head, adamw([*encoder.parameters(), *head.parameters()]))
        for _ in range(2):
            run.backward(head(encoder(run.randn(4, 5))).square().mean(), optimizer if run.sharded else None)
            norm = nn.utils.clip_grad_norm_([*encoder.parameters(), *head.parameters()], 0.5)
            optimizer.step()
            optimizer.zero_grad()
        return norm

    same_everywhere(loop)


@pytest.mark.parametrize("prepare_copy", [False, True])
@pytest.mark.parametrize("way", ["lerp", "data", "foreach", "load"])
def test_a_teacher_follows_its_student(prepare_copy, way):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        teacher = copy.deepcopy(model).requires_grad_(False)
        if prepare_copy:
            run.prepare(teacher)
        for _ in range(2):
            train(run, model, optimizer, lambda run, model: (model(x := run.randn(4, 5)) - 2 * teacher(x)).std(), 1)
            ours, theirs = list(teacher.parameters()), list(model.parameters())
            with torch.no_grad():
                if way == "foreach":
                    torch._foreach_lerp_(ours, theirs, 0.3)
                elif way == "load":
                    teacher.load_state_dict(model.state_dict())
                for mean, param in zip(ours, theirs, strict=True):
                    if way == "lerp":
                        mean.lerp_(param, 0.3)
                    elif way == "data":
                        mean.data = 0.7 * mean.data + 0.3 * param.data
        return teacher.state_dict()

    same_everywhere(loop, [{"stage": 1}, {"stage": 3}, NARROW[1]])


def test_a_moving_average_within_forward_keeps_fp32_precision():
    class Momentum(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = nn.Linear(5, 2), nn.Linear(5, 2).requires_grad_(False)

        def forward(self, x):
            with torch.no_grad():
                for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                    key.data = key.data * 0.999 + query.data * 0.001
                    key.mul_(0.999).add_(query, alpha=0.001)
                self.key.weight.mul_(0.999).add_(self.query.weight, alpha=0.001)
            return self.query(x) - self.key(x)

    def loop(run):
        model, _ = run.prepare(Momentum())
        for _ in range(3):
            loss_of(run, model)

    same_everywhere(loop, NARROW, narrow=1e-6)


@pytest.mark.parametrize("average", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7), "use_buffers": True}])
def test_averaged_model(average):
    def loop(run):
        model, optimizer = prepared(run, nn.Sequential(nn.BatchNorm1d(5), mlp()))
        averaged = swa_utils.AveragedModel(model, **average)
        for _ in range(3):
            train(run, model, optimizer, steps=1)
            averaged.update_parameters(model)
        swa_utils.update_bn([run.randn(4, 5)], averaged)
        return averaged.state_dict(), loss_of(run, averaged)

    same_everywhere(loop)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: saved(value, False)], ids=["deepcopy", "pickle"])
def test_a_copy_is_a_plain_model_with_a_plain_optimizer(duplicate):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(tied=True), adamw)
        train(run, model, optimizer, steps=1)
        del model.no_sync
        twin, twins_optimizer = duplicate((model, optimizer))
        assert type(twin.head.weight) is nn.Parameter and twin.head.weight is twin.embed.weight
        assert type(twins_optimizer) is torch.optim.AdamW
        loss_of(run, twin).backward()
        twins_optimizer.step()
        return twin.state_dict(), train(run, model, optimizer, steps=1)

    same_everywhere(loop)


@pytest.mark.parametrize(("make", "assign"), [(sgd, True), (adamw, False)])
def test_state_dicts_go_to_plain_pytorch_and_back(make, assign):
    def loop(run):
        model, optimizer = prepared(run, mlp(), make)
        train(run, model, optimizer, steps=1)
        plain = mlp().to(DEVICE)
        plain_optimizer = make(plain.parameters())
        plain.load_state_dict(saved(model.state_dict()))
        plain_optimizer.load_state_dict(saved(optimizer.state_dict()))
        plain(ones(2, 5)).mean().backward()
        plain_optimizer.step()
        model.load_state_dict(plain.state_dict(), assign=assign and run.sharded)
        model[0].load_state_dict({"bias": zeros(17).half()}, strict=False)
        state = saved(plain_optimizer.state_dict())
        optimizer.load_state_dict(state)
        return train(run, model, optimizer, steps=2), saved(state), model[2].state_dict()

    same_everywhere(loop)


def test_gathered_gives_plain_parameters_and_keeps_edits():
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(tied=True))
        run.backward(loss_of(run, model))
        if run.rank == 1:
            with zeroshard.gathered(model), torch.no_grad():
                assert all(type(param) is nn.Parameter for param in model.parameters())
                assert model(arange(3)).isfinite().all()
        with zeroshard.gathered([model.embed.weight, *model.blocks.parameters()]), zeroshard.gathered(model.head):
            table = model.embed.weight.detach()
            (table.numpy() if table.is_cpu else table)[3] = 0.25
            model.blocks[0].up.weight.data = eye(15, 7)
            nn.init.normal_(model.blocks[1].down.weight, std=0.1)
            model.blocks[2].up.weight.grad.mul_(2)
        optimizer.step()
        return train(run, model, optimizer, steps=1)

    same_everywhere(loop)


def test_harmless_conversions_are_harmless():
    def loop(run):
        model, optimizer = prepared(run, nn.Sequential(nn.BatchNorm1d(5), mlp()), adamw)
        for convert in (lambda: model.to(DEVICE, non_blocking=True), getattr(model, DEVICE), model.float, model.train):
            run.backward(loss_of(run, model))
            convert()
            optimizer.step()

    same_everywhere(loop)


@pytest.mark.parametrize("make", [sgd, adamw])
def test_release_and_prepare_again(make):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(tied=True), make)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        train(run, model, optimizer, steps=1)
        run.backward(loss_of(run, model))
        alias = model.head.weight.detach()[2]
        if run.sharded:
            zeroshard.release(model)
        assert all(type(p) is nn.Parameter and type(p.grad) is torch.Tensor for p in model.parameters())
        assert type(optimizer) in (torch.optim.SGD, torch.optim.AdamW)
        seen = alias.clone()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        model(arange(4)).mean().backward()
        optimizer.step(), optimizer.zero_grad()
        run.models.clear(), setattr(run, "starts", ())
        return seen, train(run, *run.prepare(model, optimizer), steps=2)

    same_everywhere(loop)


def held_megabytes():
    if ON_DEVICE:
        return torch.accelerator.memory_allocated() / 2**20
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024


@pytest.mark.parametrize("how", ["release", "del"])
def test_memory_and_threads_come_back(how):
    def cycle(stage):
        run = ShardedRun(stage=stage)
        model, optimizer = prepared(run, nn.Sequential(nn.Linear(5, 1500), nn.Linear(1500, 1500), mlp(1500)), adamw)
        train(run, model, optimizer, steps=1)
        if how == "release":
            zeroshard.release(model)
        return weakref.ref(model)

    def usage():
        gc.collect()
        zeroshard.release(zeroshard.prepare(mlp().to(DEVICE))[0])  # returns freed pages to the system
        return held_megabytes(), threading.active_count()

    cycle(3)
    before = usage()
    models = [cycle(stage) for stage in (0, 1, 2, 3, 2, 3)]
    after = usage()
    assert not any(model() for model in models)
    assert after[0] < before[0] + 15, "one model holds over 20 MB"
    assert after[1] <= before[1] + 1
