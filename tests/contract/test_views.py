"""What forward does with a weight has plain PyTorch's effect in any pass, and not only in the first ones."""

import ctypes

import pytest
import torch
import torch.distributed as dist
from support.compare import FP32, same_everywhere
from support.idioms import Square
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE, cpu_only, not_simulated
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

import zeroshard

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore:.* gathers the whole of")]
BF16 = [{"stage": 2, "precision": "bf16"}, {"stage": 3, "precision": "bf16"}]


class Late(Square):
    """From its fourth call on, `idiom(layer, x)` computes its output."""

    def __init__(self, idiom):
        super().__init__(5)
        self.idiom, self.calls = idiom, 0
        self.mean, self.variance = (nn.Parameter(torch.ones(5), requires_grad=False) for _ in range(2))

    def forward(self, x):
        self.calls += 1
        return self.idiom(self, x) if self.calls > 3 else self.plain(x)

    def plain(self, x):
        return F.linear(x, self.weight, self.bias) - self.mean


def stack(idiom):
    return nn.Sequential(Late(idiom), nn.Tanh(), Late(idiom), Late(idiom), nn.Linear(5, 2))


def trained(idiom):
    return lambda run: train(run, *prepared(run, stack(idiom), units=[nn.Linear]), steps=6)


def row_through_data(layer, x):
    layer.weight[0].data.zero_()
    return layer.plain(x)


def transposed_by_a_function_through_data(layer, x):
    torch.transpose(layer.weight, 0, 1).unbind()[1].data.mul_(0.5)
    return layer.plain(x)


def edited_with_autocast_off(layer, x):
    with torch.autocast(DEVICE, enabled=False):
        layer.weight.detach()[1].mul_(0.5)
    return layer.plain(x)


def statistics_in_parameters(layer, x):
    F.batch_norm(torch.arange(10.0, device=DEVICE).view(2, 5), layer.mean, layer.variance, training=True)
    return layer.plain(x)


def transpose_that_is_kept(layer, x):
    layer.kept = vars(layer).get("kept") or [layer.weight.T, layer.bias.detach()[1:2]]
    return x @ layer.kept[0] + layer.kept[1]


def edited_through_what_is_kept(layer, x):
    layer.kept = vars(layer).get("kept") or [layer.weight.detach()[2]]
    layer.kept[0].mul_(0.9)
    return layer.plain(x)


def strided_from_its_own_offset(layer, x):
    first = torch.as_strided(layer.bias, (1,), (1,), 2)
    row = layer.weight[3]
    return layer.plain(x) + first * row.as_strided((1,), (1,), row.storage_offset() + 1)


def with_private_attributes(layer, x):
    layer.weight._calls = getattr(layer.weight, "_calls", 0) + 1
    return layer.plain(x) * 0.3 * next(layer.parameters())._calls


def in_fp32_with_autocast_off(layer, x):
    with torch.autocast(DEVICE, enabled=False):
        return x.float() @ layer.weight.T + layer.bias


def in_a_function_that_autocast_leaves_out(layer, x):
    return torch.lerp(x.float(), layer.weight[:4], 0.5)


def parametrized(layer, x):
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    try:
        return layer.plain(x)
    finally:
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)


IDIOMS = [
    *(row_through_data, transposed_by_a_function_through_data, edited_with_autocast_off, statistics_in_parameters),
    *(transpose_that_is_kept, edited_through_what_is_kept, strided_from_its_own_offset, with_private_attributes),
    *(in_fp32_with_autocast_off, in_a_function_that_autocast_leaves_out, parametrized),
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_that_first_comes_in_a_later_pass(idiom):
    same_everywhere(trained(idiom), [*FP32, *BF16])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_slice_that_forward_has_kept_follows_the_weight_outside_forward(stage):
    def loop(run):
        model, optimizer = prepared(run, stack(transpose_that_is_kept))
        train(run, model, optimizer, steps=5)
        model[0].kept[1].add_(1)
        return model[0].kept[0].clone(), model[0].kept[1].tolist()

    matches_oracle(loop, stage=stage)


@cpu_only("the host cannot write to a device's address")
def test_a_kernel_may_write_to_the_weights_address():
    def idiom(layer, x):
        ctypes.memset(layer.weight.data_ptr(), 0, 3 * layer.weight.element_size())
        return layer.plain(x)

    same_everywhere(trained(idiom), [*FP32, BF16[1]])


@cpu_only("a tensor on a device has no array")
def test_an_array_of_a_weight_is_read_only_within_forward_too():
    def idiom(layer, x):
        layer.weight.detach().numpy()[0] = 0

    with pytest.raises(ValueError, match="read-only"):
        trained(idiom)(ShardedRun(stage=3))


def test_an_edit_that_needs_a_graph_is_refused_as_it_is_for_a_leaf():
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        trained(lambda layer, x: layer.weight.mul_(2))(ShardedRun(stage=3))


@pytest.mark.parametrize("how", ["grad", "backward"])
def test_a_weight_that_is_read_after_later_layers_is_the_one_in_the_graph(how):
    class Balanced(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Linear(5, 5), mlp(outputs=5)

        def forward(self, x):
            loss = self.first(self.rest(self.first(x))).square().mean()
            if how == "backward":
                loss.backward(inputs=[self.first.weight], retain_graph=True)
                return loss
            (slope,) = torch.autograd.grad(loss, self.first.weight, retain_graph=True)
            return loss / (1 + slope.norm())

    def loop(run):
        return train(run, *prepared(run, Balanced()), lambda run, model: model(run.randn(4, 5)))

    same_everywhere(loop, FP32)


@pytest.mark.parametrize("where", ["round the model", "within a layer"])
def test_hooks_on_saved_tensors_may_tell_them_apart_by_address(where):
    def once_for_each_address():
        def pack(tensor):
            if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
                alive.append(tensor)
            return copies.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), tensor.detach().clone())

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)

    class Wide(nn.Linear):
        def forward(self, x):
            if where == "round the model":
                return super().forward(x).tanh()
            with once_for_each_address():
                return super().forward(x).tanh()

    def loss(run, model):
        copies.clear()
        if where == "within a layer":
            return model(run.randn(2, 130)).square().mean()
        with once_for_each_address():
            return model(run.randn(2, 130)).square().mean()

    copies, alive = {}, []
    matches_oracle(
        lambda run: train(run, *prepared(run, nn.Sequential(*(Wide(130, 130) for _ in range(6)))), loss), stage=3
    )


@pytest.mark.parametrize("when", ["before prepare", "after prepare"])
@pytest.mark.parametrize("kind", ["register_hook", "register_prehook"])
def test_a_hook_on_an_accumulation_node_is_refused(when, kind):
    def hook(model):
        node = model[2].bias.view_as(model[2].bias).grad_fn.next_functions[0][0]
        getattr(node, kind)(lambda *_: None)
        return node

    run, model = ShardedRun(stage=3), mlp().to(DEVICE)
    nodes = [hook(model)] if when == "before prepare" else []
    model, optimizer = prepared(run, model)
    nodes = nodes or [hook(model)]
    with pytest.raises(zeroshard.ZeroshardError, match=r"node of 2\.bias .* register_post_accumulate_grad_hook"):
        train(run, model, optimizer)


class Pair(nn.Module):
    def __init__(self, follow):
        super().__init__()
        self.student, self.teacher, self.follow = nn.Linear(7, 7), nn.Linear(7, 7).requires_grad_(False), follow

    @torch.no_grad()
    def forward(self, x):
        self.student(x), self.teacher(x)
        self.follow(self.teacher.weight, self.student.weight)
        self.follow(self.teacher.bias, self.student.bias)
        return self.teacher(x)


def perturbed_and_restored(slow, fast):
    backup = slow.detach().clone()
    slow.add_(1)
    slow.copy_(backup).lerp_(fast, 0.001)


FOLLOWING = {
    "copy": lambda slow, fast: slow.copy_(0.999 * slow + 0.001 * fast),
    "data": lambda slow, fast: setattr(slow, "data", torch.lerp(slow, fast, 0.001)),
    "in place": lambda slow, fast: slow.mul_(0.999).add_(fast, alpha=0.001),
    "a slice": lambda slow, fast: slow[:].lerp_(fast[:], 0.001),
    "any function": lambda slow, fast: slow.copy_((slow.tanh().atanh() / slow.norm()).mul_(fast.norm())),
    "by data": lambda slow, fast: slow.data.copy_(slow - 0.001 * torch.ones(slow.shape, device=DEVICE)),
    "a backup": perturbed_and_restored,
}


@pytest.mark.parametrize("follow", FOLLOWING)
@pytest.mark.parametrize("stage", [2, 3])
def test_small_updates_within_a_16_bit_forward_reach_the_master(follow, stage):
    def loop(run):
        model, _ = run.prepare(Pair(FOLLOWING[follow]).train(stage == 3 or follow == "a backup"))
        for _ in range(4):
            model(run.randn(2, 7))

    matches_oracle(loop, 1e-6, stage=stage, precision="bf16")


def after_its_operand_has_changed(slow, fast):
    values = slow * 0.999
    slow.add_(1)
    slow.copy_(values)


@pytest.mark.parametrize("follow", [after_its_operand_has_changed, lambda slow, fast: slow.copy_(F.dropout(slow))])
def test_a_16_bit_value_for_a_weight_that_cannot_be_computed_again_is_refused(follow):
    run = ShardedRun(stage=3, precision="bf16")
    model, _ = run.prepare(Pair(follow))
    with pytest.raises(zeroshard.ZeroshardError, match=r"gave teacher\.weight values .* `keep_fp32`"):
        model(run.randn(2, 7))


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrized_layer_in_16_bits(wrap):
    def loop(run):
        model = mlp()
        wrap(model[0])
        return train(run, *prepared(run, model))

    same_everywhere(loop, BF16)


def test_activations_keep_a_class_of_their_own():
    class Tagged(torch.Tensor):
        pass

    def loop(run):
        model, _ = prepared(run, mlp())
        output = model(run.randn(2, 5).as_subclass(Tagged))
        return type(output) is Tagged, output.as_subclass(torch.Tensor)

    matches_oracle(loop, stage=3)


@not_simulated("the fused path is for the CPU and CUDA")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("options", [{"stage": 2, "units": None}, {"stage": 3}], ids=str)
def test_an_encoder_in_evaluation_gives_zeros_for_padding(options):
    def loop(run):
        model, _ = run.prepare(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval())
        padding = torch.arange(4).expand(2, 4) >= torch.tensor([[4], [2]])
        with torch.no_grad():
            return model(run.randn(2, 4, 8), src_key_padding_mask=padding)

    matches_oracle(loop, **options)


# Edits and clipping that differ by rank


CLIPS = {
    "the optimizer's": lambda run, model, optimizer: (
        optimizer.clip_grad_norm(0.1) if run.sharded else nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    ),
    "by norm": lambda run, model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "by value": lambda run, model, optimizer: nn.utils.clip_grad_value_(model.parameters(), 0.01),
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_clipping_after_a_last_pass_under_no_sync_clips_the_average(clip, make_optimizer):
    def loop(run):
        model, optimizer = prepared(run, mlp(), make_optimizer)
        norms = []
        for synced_passes in (0, 1):
            for _ in range(synced_passes):
                run.backward(loss_of(run, model))
            with model.no_sync():
                run.backward(loss_of(run, model))
            norms.append(CLIPS[clip](run, model, optimizer))
            optimizer.step()
            optimizer.zero_grad()
        return norms

    same_everywhere(loop, FP32)


def test_clipping_by_one_ranks_own_norm_is_refused():
    run = ShardedRun(stage=2)
    model, _ = prepared(run, mlp())
    with model.no_sync():
        loss_of(run, model).backward()
    norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
    with pytest.raises(zeroshard.ZeroshardError, match="Use clip_grad_norm_"):
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)


DIFFERING = {
    "a mask": lambda run, model: model[0].weight.data.mul_(torch.eye(5, device=DEVICE)[1 + 3 * run.rank].roll(3)),
    "rows": lambda run, model: model[0].weight.data[run.rank].zero_(),
    "lists": lambda run, model: torch._foreach_zero_([model[0].bias.data, model[2 + run.rank].bias.data]),
}


@pytest.mark.parametrize("edit", DIFFERING)
def test_edits_that_differ_only_in_their_place_are_refused(edit):
    run = ShardedRun(stage=3)
    model, _ = prepared(run, mlp())
    with pytest.raises(zeroshard.ZeroshardError, match="on every rank"):
        DIFFERING[edit](run, model)


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("update", [lambda grad: grad, lambda grad: grad @ grad.T @ grad], ids=["pointwise", "matrix"])
def test_an_optimizer_that_divides_the_parameters_between_the_ranks_is_refused(update):
    class Dividing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            matrices = self.param_groups[0]["params"]
            for matrix in matrices[run.rank :: run.size]:
                matrix.sub_(update(matrix.grad))
            for index, matrix in enumerate(matrices):
                dist.broadcast(matrix, index % run.size)

    run = ShardedRun(stage=2)
    model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 2, bias=False))
    with pytest.raises(zeroshard.ZeroshardError, match="single-device variant"):
        train(run, *prepared(run, model, lambda params: Dividing(params, {})))


def in_this_ranks_order(params):
    first, *rest = params
    return [first, *(reversed(rest) if dist.get_rank() else rest)]


class Unordered(torch.optim.Optimizer):
    """As one that keeps its parameters in a set."""

    @torch.no_grad()
    def step(self):
        for param in in_this_ranks_order(self.param_groups[0]["params"]):
            update = param.grad
            if self.defaults["sums"]:
                update = self.state[param].setdefault("sum", torch.zeros_like(param)).add_(update)
            param.sub_(update, alpha=0.1)


def with_unordered_steps(run, sums):
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4)), nn.Linear(5, 2))
    return prepared(run, model, lambda params: Unordered(params, {"sums": sums}))


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_may_edit_the_same_tensors_in_different_orders(stage):
    def loop(run):
        model, optimizer = with_unordered_steps(run, sums=False)
        losses = train(run, model, optimizer)
        with torch.no_grad():
            torch._foreach_mul_(in_this_ranks_order(model.parameters()), 0.5)
        return losses, loss_of(run, model)

    matches_oracle(loop, stage=stage)


@pytest.mark.ranks(2, fresh=True)
def test_an_optimizer_that_makes_its_state_in_different_orders_is_refused():
    run = ShardedRun(stage=2)
    with pytest.raises(zeroshard.ZeroshardError, match="in the same order"):
        train(run, *with_unordered_steps(run, sums=True))
