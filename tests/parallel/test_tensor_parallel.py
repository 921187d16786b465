"""Tensor and sequence parallelism on 2 x 2 ranks, against the unsplit model."""

import copy
import functools
import gc
import io
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from support import meshes
from support.meshes import adamw, assert_norms, assert_weights, mesh_of, network, oracle, prepared, sgd, train
from support.paths import DEVICE
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint

import zeroshard

pytestmark = pytest.mark.ranks(4)


def split(sequence=False, make_optimizer=sgd, mesh=None, **options):
    mesh = mesh or mesh_of(dp=2, tp=2)
    model = meshes.tensor_parallel(network(), mesh["tp"], sequence)
    return *prepared(model, make_optimizer, process_group=mesh["dp"], **options), mesh.get_group("dp")


def assert_equals_oracle(sequence=False, make_optimizer=sgd, tolerance=1e-5, clipping=(), **options):
    weights, norms = oracle(network(), make_optimizer, **dict(clipping))
    model, optimizer, group = split(sequence, make_optimizer, **options)
    assert_norms(train(model, optimizer, group, **dict(clipping)), norms, tolerance)
    assert_weights(model, weights, tolerance)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("sequence", [False, True])
def test_weights_and_norms_are_the_unsplit_models(stage, sequence):
    assert_equals_oracle(sequence, stage=stage, units=[meshes.Block])
    assert_equals_oracle(sequence, adamw, stage=stage)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"stage": 3, "precision": "bf16"}, 0.03),
        ({"stage": 1, "precision": "fp16", "loss_scale": 64.0}, 0.005),
        ({"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"}, 1e-5),
        ({"stage": 3, "compact_state": True}, 0.01),
        ({"stage": 3, "recompute": True, "units": [meshes.Block]}, 1e-5),
        ({"stage": 3, "recompute": "offload", "units": [meshes.Block]}, 1e-5),
        ({"stage": 2, "shard_size": 1}, 1e-5),
    ],
    ids=str,
)
@pytest.mark.long
def test_with_other_options(options, tolerance):
    assert_equals_oracle(True, adamw, tolerance, **options)


@pytest.mark.parametrize("sizes", [{"dp": 1, "tp": 4}, {"tp": 2, "dp": 2}, {"dp": 4, "tp": 1}], ids=str)
def test_other_meshes_and_uneven_parts(sizes):
    assert_equals_oracle(mesh=mesh_of(**sizes), stage=3)


@pytest.mark.parametrize("clipping", [{"norm_type": math.inf}, {"norm_type": 1.0, "foreach": False}], ids=str)
def test_other_ways_to_clip(clipping):
    assert_equals_oracle(clipping=clipping)


def muon(params):
    return torch.optim.Muon([param for param in params if param.ndim == 2], lr=0.01)


@pytest.mark.parametrize(
    ("make_optimizer", "tolerance"),
    [
        (functools.partial(sgd, foreach=True), 1e-5),
        (functools.partial(sgd, fused=True), 1e-5),
        (functools.partial(adamw, amsgrad=True, foreach=True), 1e-5),
        (functools.partial(torch.optim.Adagrad, lr=0.01, eps=1e-3), 1e-5),
        (muon, 0.003),
    ],
    ids=["foreach", "fused", "amsgrad", "adagrad", "muon"],
)
@pytest.mark.long
def test_other_optimizers_see_whole_parameters(make_optimizer, tolerance):
    assert_equals_oracle(False, make_optimizer, tolerance, stage=3)


def test_a_process_group_will_do_and_the_first_ranks_plain_weights_win():
    mesh = mesh_of(dp=2, tp=2)
    weights, _ = oracle(network())
    model = meshes.tensor_parallel(network(seed=dist.get_rank()), mesh["tp"])
    model, optimizer = prepared(model, process_group=mesh.get_group("dp"), max_grad_norm=meshes.MAX_NORM)
    for step in range(3):
        for tokens in meshes.batch(step, mesh.get_group("dp")).chunk(2):
            with model.no_sync():
                (meshes.cross_entropy(model(tokens), tokens) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_weights(model, weights)


def test_a_model_that_is_not_split_counts_once_on_the_same_mesh():
    mesh = mesh_of(dp=2, tp=2)
    model, optimizer = prepared(network(), process_group=mesh["dp"])
    assert_norms(train(model, optimizer, mesh.get_group("dp")), oracle(network())[1])


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_an_overflow_in_one_part_skips_the_step_on_all(make_optimizer):
    model, optimizer, group = split(False, make_optimizer, precision="bf16")
    factor = math.inf if dist.get_rank() == 3 else 1.0
    with model[1].up.weight.register_hook(lambda grad: grad * factor):
        tokens = meshes.batch(0, group)
        meshes.cross_entropy(model(tokens), tokens).backward()
    optimizer.step()
    assert optimizer.step_was_skipped
    assert_weights(model, network().state_dict(), 0)


def test_each_rank_holds_its_share_of_its_part():
    mesh = mesh_of(dp=2, tp=2)
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))).to(DEVICE)
    plan = {str(at): (meshes.RowwiseParallel if at % 2 else meshes.ColwiseParallel)() for at in range(4)}
    meshes.parallelize_module(model, mesh["tp"], plan)
    model, optimizer = prepared(model, adamw, process_group=mesh["dp"], stage=3, units=[nn.Linear])
    loss = model(torch.ones(2, 256, device=DEVICE)).sum()
    loss.backward()
    optimizer.step()
    assert zeroshard.memory_report(model).model_state == pytest.approx(16 * 4 * 256**2 / 4, rel=0.01)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_stays_a_dtensor_for_ordinary_lines(stage):
    def lines(model, optimizer, group):
        seen = []
        weight = model[1].up.weight
        whole = lambda tensor: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()  # noqa: E731
        weight.register_post_accumulate_grad_hook(lambda param: seen.append(whole(param.grad)))
        model[1].down.weight.register_hook(lambda grad: grad * 2)
        model[2].up.bias.requires_grad_(False)
        model.to(DEVICE)
        with torch.no_grad():
            weight.mul_(0.5)
            model[2].down.weight.data = model[1].down.weight.detach() + 0.1
        tokens = meshes.batch(0, group)
        penalty = weight.square().sum()
        loss = meshes.cross_entropy(model(tokens), tokens) + (penalty.full_tensor() if group else penalty)
        (by_hand,) = torch.autograd.grad(penalty, [weight], retain_graph=True)
        loss.backward()
        assert weight.grad is weight.grad and model[2].up.bias.grad is None
        seen += [whole(by_hand), whole(weight.grad.norm()), whole(weight.t())]
        weight.grad.mul_(3)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        seen.append(whole(optimizer.state[weight]["momentum_buffer"]))
        with torch.inference_mode():
            seen.append(model(meshes.batch(1)))
        return seen, copy.deepcopy(model).state_dict()

    plain = network()
    expected, weights = lines(plain, sgd(plain.parameters()), None)
    model, optimizer, group = split(stage=stage)
    assert all(isinstance(model[1].up.weight, cls) for cls in (DTensor, nn.Parameter))
    assert model[1].up.weight.shape == plain[1].up.weight.shape
    torch.testing.assert_close(lines(model, optimizer, group)[0], expected)
    assert_weights(model, weights)
    with pytest.raises(zeroshard.ZeroshardError, match=r"cannot become .*float16.* `precision` option"):
        model[1].up.half()
    assert_weights(copy.deepcopy(model), weights)


def test_torchs_state_dicts_gathered_and_release():
    weights, _ = oracle(network(), adamw)
    model, optimizer, group = split(False, adamw, stage=3)
    train(model, optimizer, group, steps=range(1))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)

    model, optimizer, group = split(False, adamw, stage=2)
    with zeroshard.gathered(model), torch.no_grad():
        model[1].up.weight.zero_()
    assert not model[1].up.weight.full_tensor().any()
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, group, steps=range(1, 2))

    zeroshard.release(model)
    assert {type(each) for each in (model[1].up.weight, optimizer.state[model[1].up.weight]["exp_avg"])} == {DTensor}
    zeroshard.prepare(model, optimizer, process_group=group)
    train(model, optimizer, group, steps=range(2, 3))
    assert_weights(model, weights)


def test_a_custom_function_and_a_partial_gradient():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            return None, (grad * ctx.saved_tensors[0]).sum(0)

    class Model(nn.Module):
        def forward(self, x):
            return Scale.apply(x, next(self.parameters())).full_tensor().sum()

    mesh = mesh_of(dp=2, tp=2)
    model = Model()
    model.weight = nn.Parameter(distribute_tensor(torch.ones(3, device=DEVICE), mesh["tp"], [Replicate()]))
    zeroshard.prepare(model, process_group=mesh["dp"], stage=3)
    rows = torch.arange(12.0, device=DEVICE).view(2, 2, 3)
    model(distribute_tensor(rows[mesh.get_local_rank("dp")], mesh["tp"], [Shard(0)])).backward()
    torch.testing.assert_close(model.weight.grad.full_tensor(), rows.sum((0, 1)) / 2)


@pytest.mark.parametrize("how", ["meta", "sharded_init"])
def test_a_model_that_is_never_whole_gets_the_unsplit_models_weights(how):
    mesh = mesh_of(dp=2, tp=2)

    def build():
        return nn.Sequential(nn.Embedding(meshes.VOCABULARY, 8), meshes.Block(), nn.Linear(8, meshes.VOCABULARY))

    torch.manual_seed(0)
    with torch.device(DEVICE):
        weights, norms = oracle(build())
    torch.manual_seed(0)
    with torch.device("meta" if how == "meta" else DEVICE):
        if how == "meta":
            model = build()
        else:
            with zeroshard.sharded_init(process_group=mesh["dp"], device=DEVICE):
                model = build()
    meshes.tensor_parallel(model, mesh["tp"])
    torch.manual_seed(0)
    model, optimizer = prepared(model, process_group=mesh["dp"], stage=3, device=DEVICE)
    assert_norms(train(model, optimizer, mesh.get_group("dp")), norms)
    assert_weights(model, weights)


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "compiled"])
@pytest.mark.long
def test_checkpointed_and_compiled_blocks(how):
    weights, norms = oracle(network())
    model, optimizer, group = split(how != "compiled", stage=3, units=[meshes.Block])
    for block in model[1:3]:
        if how == "compiled":
            block.compile(backend="aot_eager")
        else:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=how == "reentrant")
    assert_norms(train(model, optimizer, group), norms)
    assert_weights(model, weights)


def test_torchs_grad_scaler_and_a_loss_over_divided_logits():
    mesh = mesh_of(dp=2, tp=2)
    weights, _ = oracle(network())
    model = network()
    head = meshes.ColwiseParallel(use_local_output=False)
    model, optimizer = prepared(meshes.parallelize_module(model, mesh["tp"], {"4": head}), process_group=mesh["dp"])
    scaler = torch.amp.GradScaler(DEVICE, init_scale=16)
    for step in (0, None, 1, 2):
        tokens = meshes.batch(step or 0, mesh.get_group("dp"))
        factor = math.inf if step is None and dist.get_rank() == 1 else 1.0
        with loss_parallel(), model[4].bias.register_hook(lambda grad, factor=factor: grad * factor):
            (
                meshes.cross_entropy(model(tokens), tokens) * scaler.scale(torch.ones((), device=DEVICE)).item()
            ).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), meshes.MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 8
    assert_weights(model, weights)


def test_a_moving_average_of_a_second_model():
    def average(model, optimizer, group, follower):
        for step in range(2):
            train(model, optimizer, group, steps=[step])
            with torch.no_grad():
                torch._foreach_lerp_(list(follower.parameters()), list(model.parameters()), 0.25)
                for ours, theirs in zip(follower.state_dict().values(), model.state_dict().values(), strict=True):
                    ours.lerp_(theirs, 0.5)
                follower(meshes.batch(0))

    plain, expected = network(), network()
    average(plain, sgd(plain.parameters()), None, expected)
    follower = split(stage=3)[0]
    average(*split(stage=3), follower)
    assert_weights(follower, expected.state_dict())


@pytest.mark.ranks(8, fresh=True, seconds=150)
@pytest.mark.long
def test_shards_within_replicas_within_the_mesh():
    assert_equals_oracle(True, adamw, mesh=mesh_of(dp=4, tp=2), stage=3, shard_size=2)


def test_a_model_that_is_dropped_is_freed():
    model, optimizer, group = split(stage=2)
    train(model, optimizer, group, steps=[0])
    held = [weakref.ref(each) for each in (model, model[1].up.weight, optimizer._engines[0].buckets[0])]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in held] == [None] * 3


@pytest.mark.parametrize("stage", [2, 3])
def test_streamed_weights_come_out_whole_and_training_goes_on_after_a_pause(stage):
    model, optimizer, group = split(stage=stage)
    train(model, optimizer, group, steps=[0])
    with zeroshard.offloaded(model):
        streamed = dict(zeroshard.stream_weights(model))
    assert all(type(tensor) is torch.Tensor for tensor in streamed.values())
    torch.testing.assert_close(streamed, dict(oracle(network(), steps=[0])[0]), check_device=False)
    train(model, optimizer, group, steps=[1, 2])
    assert_weights(model, oracle(network())[0])
