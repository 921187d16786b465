"""DistributedDataParallel round a prepared model. The oracle is the same wrapper round a plain one."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import LEAVES, Run, matches_oracle
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

import zeroshard
from zeroshard.engine.engine import engine_of

pytestmark = pytest.mark.ranks(2)


def same_as_ddp(loop, stage=3):
    """`loop(run, prepare)` sees the same whether `prepare` shards a model or does nothing."""

    def prepare(model):
        return zeroshard.prepare(model, stage=stage, units=LEAVES)[0]

    expected = loop(Run(), lambda model: model)
    torch.testing.assert_close(loop(Run(), prepare), expected, rtol=1e-5, atol=1e-5)


def steps(run, model, *optimizers, count=3):
    norms = []
    for _ in range(count):
        loss_of(run, model).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return norms, dict(model.state_dict())


@pytest.mark.parametrize(("stage", "make_optimizer"), [(0, sgd), (2, adamw), (3, sgd)])
@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph", "gradient_as_bucket_view"])
def test_a_wrapper_made_after_prepare_trains_and_shares_buffers(stage, make_optimizer, option):
    def loop(run, prepare):
        model = prepare(nn.Sequential(nn.BatchNorm1d(5), mlp()).to(run.device))
        wrapper = DistributedDataParallel(model, **{option: True} if option else {})
        wrapper.register_comm_hook(None, allreduce_hook)
        return steps(run, wrapper, make_optimizer(wrapper.parameters()))

    same_as_ddp(loop, stage)


def test_wrapping_gathers_nothing_and_leaves_the_parameters_as_they_were():
    model, _ = zeroshard.prepare(LanguageModel(width=64, tied=True).to(Run().device), stage=3)
    p2p = engine_of(model, "").context.transport.connection.p2p
    names, sent = list(model.state_dict(keep_vars=True)), p2p.bytes_sent

    wrapper = DistributedDataParallel(model)

    assert p2p.bytes_sent == sent
    assert int(wrapper._get_ddp_logging_data()["total_parameter_size_bytes"]) == 4
    assert list(model.state_dict(keep_vars=True)) == names
    assert model.head.weight is model.embed.weight


def test_the_wrappers_no_sync_keeps_gradients_local():
    def loop(run, prepare):
        wrapper = DistributedDataParallel(prepare(mlp().to(run.device)))
        with wrapper.no_sync():
            for _ in range(1 + run.rank):
                loss_of(run, wrapper).backward()
        local = wrapper.module[0].weight.grad.clone()
        return local, steps(run, wrapper, sgd(wrapper.parameters()))

    same_as_ddp(loop)


def test_the_wrapper_averages_the_parameters_that_are_not_prepared():
    def loop(run, prepare):
        body = prepare(mlp(5, 5).to(run.device))
        torch.manual_seed(run.rank)
        head = nn.Linear(5, 2).to(run.device)
        wrapper = DistributedDataParallel(nn.Sequential(body, head))
        return steps(run, wrapper, sgd(body.parameters()), sgd(head.parameters()))

    same_as_ddp(loop)


@pytest.mark.parametrize("wrapped", ["before", "after"])
@pytest.mark.parametrize("static_graph", [False, True])
def test_after_release_the_wrapper_averages_again(wrapped, static_graph):
    def loop(run, prepare):
        model = mlp().to(run.device)
        if wrapped == "before":
            wrapper = prepare(DistributedDataParallel(model, static_graph=static_graph))
        else:
            wrapper = DistributedDataParallel(prepare(model), static_graph=static_graph)
        optimizer = sgd(model.parameters())
        steps(run, wrapper, optimizer)
        if hasattr(optimizer, "backward"):
            zeroshard.release(wrapper)
        return steps(run, wrapper, optimizer)

    same_as_ddp(loop)


def test_a_copy_of_the_wrapper_is_a_plain_one():
    def loop(run, prepare):
        twin = copy.deepcopy(DistributedDataParallel(prepare(mlp().to(run.device))))
        with twin.no_sync():
            loss_of(run, twin).backward()
        return twin.module[0].weight.grad.clone(), steps(run, twin, sgd(twin.parameters()))

    same_as_ddp(loop)


def test_arguments_that_cannot_be_honoured_are_refused_and_the_model_still_trains():
    def loop(run, prepare):
        model = prepare(mlp().to(run.device))
        if hasattr(model, "no_sync"):
            alone = [dist.new_group([rank]) for rank in range(run.size)][run.rank]
            with pytest.raises(zeroshard.ZeroshardError, match=r"0\.weight was prepared on ranks \[0, 1\]"):
                DistributedDataParallel(model, process_group=alone)
            with pytest.raises(zeroshard.ZeroshardError, match=r"`mixed_precision`.*Pass `precision`"):
                DistributedDataParallel(model, mixed_precision=_MixedPrecision(torch.bfloat16))
        return steps(run, DistributedDataParallel(model), sgd(model.parameters()))

    same_as_ddp(loop)


def wrapped(when, model, prepare):
    return prepare(DistributedDataParallel(model)) if when == "before" else DistributedDataParallel(prepare(model))


def test_a_wrapper_made_before_prepare_goes_on_sharing_buffers():
    def loop(run, prepare):
        wrapper = wrapped("before", nn.Sequential(nn.BatchNorm1d(5), mlp()).to(run.device), prepare)
        return steps(run, wrapper, sgd(wrapper.parameters())), wrapper.eval()(run.randn(2, 5))

    same_as_ddp(loop)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("stage", "make_optimizer", "when"), [(2, adamw, "before"), (3, sgd, "after"), (0, sgd, "after")]
)
def test_join_covers_uneven_data(stage, make_optimizer, when):
    def loop(run, prepare):
        wrapper = wrapped(when, nn.Sequential(nn.BatchNorm1d(5), mlp()).to(run.device), prepare)
        optimizer = make_optimizer(wrapper.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        with wrapper.join():
            for _ in range([2, 4, 1][run.rank]):
                with wrapper.no_sync():
                    loss_of(run, wrapper).backward()
                steps(run, wrapper, optimizer, count=1)
                schedule.step()
        return dict(wrapper.state_dict())

    same_as_ddp(loop, stage)


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_a_rank_that_has_joined_leaves_its_ignored_parameters_alone(make_optimizer):
    def loop(run, prepare):
        model = mlp().to(run.device)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["4.weight", "4.bias"])
        wrapper = wrapped("before", model, prepare)
        optimizer = make_optimizer(wrapper.parameters())
        with wrapper.join():
            for _ in range(1 + 3 * run.rank):
                optimizer.zero_grad()
                loss_of(run, wrapper).backward()
                optimizer.step()
        return dict(wrapper.state_dict()), model[4].weight.grad

    same_as_ddp(loop, 2)


def warm_up_and_decay(optimizer):
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.LinearLR(optimizer, 0.2, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]
    return schedulers.SequentialLR(optimizer, parts, [3])


class ByHand:
    def __init__(self, optimizer):
        self.group, self.count = optimizer.param_groups[0], 0

    def step(self):
        self.count += 1
        self.group["lr"] = torch.tensor(0.05 / self.count)


@pytest.mark.parametrize(
    ("stage", "make_optimizer", "make_schedule", "batches"),
    [
        (2, adamw, warm_up_and_decay, [(2, 4), (3, 1)]),
        (3, sgd, lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 12), [(0, 3), (2, 3)]),
        (3, sgd, ByHand, [(3, 1), (3, 2)]),
    ],
)
def test_over_several_joins_the_schedule_counts_the_steps_of_the_job(stage, make_optimizer, make_schedule, batches):
    def loop(run):
        model, optimizer = prepared(run, mlp(), make_optimizer)
        wrapper = DistributedDataParallel(model) if run.sharded else model
        schedule = make_schedule(optimizer)
        for counts in batches:
            with wrapper.join() if run.sharded else contextlib.nullcontext():
                for step in range(counts[run.rank] if run.sharded else max(counts)):
                    optimizer.zero_grad(set_to_none=stage == 2)
                    run.backward(loss_of(run, wrapper) if step < counts[run.rank] else model[0].bias.sum() * 0)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    schedule.step()
        if make_schedule is not ByHand:
            optimizer.zero_grad()
            train(run, wrapper, optimizer, steps=1)
            schedule.step()
        return float(optimizer.param_groups[0]["lr"])

    matches_oracle(loop, stage=stage)


def test_join_covers_two_optimizers_a_schedule_by_epoch_and_an_unfinished_accumulation():
    def loop(run, prepare):
        wrapper = wrapped("after", mlp().to(run.device), prepare)
        optimizers = sgd(wrapper.module[:2].parameters()), sgd(wrapper.module[2:].parameters(), momentum=0)
        optimizers[0].param_groups[0]["momentum"] = 0  # under DDP, a rank that has joined keeps its old state
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
        for _ in range(2):
            with wrapper.join():
                for step in range([3, 6][run.rank]):
                    if step % 2:
                        steps(run, wrapper, *optimizers, count=1)
                        continue
                    with wrapper.no_sync():
                        loss_of(run, wrapper).backward()
                schedule.step()
        return dict(wrapper.state_dict())

    same_as_ddp(loop)


def test_join_covers_a_grad_scaler():
    def loop(run, prepare):
        wrapper = wrapped("before", mlp().to(run.device), prepare)
        optimizer, scaler = sgd(wrapper.parameters()), torch.amp.GradScaler(run.device, growth_interval=2)
        with wrapper.join():
            for _ in range(1 + 2 * run.rank):
                scaler.scale(loss_of(run, wrapper)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(wrapper.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert not hasattr(optimizer, "backward") or scaler.get_scale() == 2**17  # on the rank that ran out, too
        return dict(wrapper.state_dict())

    same_as_ddp(loop)


def test_join_can_throw_and_refuses_what_it_cannot_do():
    run = Run()
    wrapper = DistributedDataParallel(zeroshard.prepare(mlp().to(run.device))[0])
    with pytest.raises(RuntimeError, match="exhausted inputs"), wrapper.join(throw_on_early_termination=True):
        steps(run, wrapper, sgd(wrapper.parameters()), count=1 + run.rank)
    with pytest.raises(zeroshard.ZeroshardError, match="Leave the argument out"), wrapper.join(False):
        pass
    with pytest.raises(zeroshard.ZeroshardError, match=r"with model\.join"):
        Join([wrapper])


def with_an_own_head(run):
    model = mlp().to(run.device)
    nn.init.constant_(model[4].weight, 0.1 * (1 + run.rank))
    return model


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_ignored_parameters_stay_each_ranks_own(when, make_optimizer):
    def loop(run, prepare):
        model = with_an_own_head(run)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["4.weight"])
        wrapper = wrapped(when, model, prepare)
        optimizer = make_optimizer(wrapper.parameters())
        for _ in range(3):
            loss_of(run, wrapper).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(wrapper.state_dict())

    same_as_ddp(loop)


@pytest.mark.ranks(2, fresh=True)
def test_ignored_parameters_are_checkpointed_as_each_ranks_own_and_not_clipped_with_the_rest(tmp_path):
    def start():
        run = Run()
        model = with_an_own_head(run)
        return run, *zeroshard.prepare(model, adamw(model.parameters()), stage=3, ignore=[model[4]])

    def go_on(run, model, optimizer):
        for _ in range(2):
            loss_of(run, model).backward()
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

    run, model, optimizer = start()
    go_on(run, model, optimizer)
    zeroshard.save(tmp_path, model, optimizer)
    expected = go_on(Run(), model, optimizer)
    assert type(model[4].weight) is nn.Parameter

    run, model, optimizer = start()
    zeroshard.load(tmp_path, model, optimizer)
    torch.testing.assert_close(go_on(Run(), model, optimizer), expected, rtol=0, atol=0)

    loss_of(run, model).backward()
    with pytest.raises(zeroshard.ZeroshardError, match="Clip the two sets apart"):
        optimizer.clip_grad_norm(0.01)
    with pytest.raises(zeroshard.ZeroshardError, match="different values"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        zeroshard.save(tmp_path, model, optimizer)  # an accelerator's numbers are compared only later


def test_a_checkpoint_that_holds_an_ignored_parameter_once_gives_it_to_every_rank(tmp_path):
    run = Run()
    shared, optimizer = zeroshard.prepare(model := mlp().to(run.device), adamw(model.parameters()))
    steps(run, shared, optimizer)
    zeroshard.save(tmp_path, shared, optimizer)
    model = with_an_own_head(run)
    model, own = zeroshard.prepare(model, adamw(model.parameters()), ignore=model[4])
    zeroshard.load(tmp_path, model, own)
    torch.testing.assert_close(model.state_dict(), shared.state_dict())
    torch.testing.assert_close(own.state_dict()["state"], optimizer.state_dict()["state"])
