"""Frozen weights that bitsandbytes or torchao have quantised are sharded at stage 3."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from support.models import adamw, sgd
from support.oracle import Run, ShardedRun, matches_oracle
from support.paths import DEVICE, not_simulated
from support.ranks import on_ranks
from torch import nn

import zeroshard
from zeroshard.cli.main import main

WIDTH = 256
LIBRARIES = not_simulated("the libraries have no kernels for the simulated device")


class Packed(nn.Module):
    """As the libraries do it: scales in an object of its own, and backward holds on to both."""

    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return x @ (weight.float() * weight.state.scales).T

        @staticmethod
        def backward(ctx, grad):
            return grad @ (ctx.weight.float() * ctx.weight.state.scales), None

    class State:
        def __init__(self):
            self.scales = torch.rand(WIDTH, WIDTH // 64, device="cpu").repeat_interleave(64, 1).to(DEVICE) / 1000

    def __init__(self):
        super().__init__()
        values = torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8).to(DEVICE)
        self.weight = nn.Parameter(values, requires_grad=False)
        self.weight.state = self.State()

    def forward(self, x):
        return self.Multiply.apply(x, self.weight)


def bitsandbytes(name, **options):
    import bitsandbytes

    return getattr(bitsandbytes.nn, name)(WIDTH, WIDTH, bias=False, **options).to("cpu")


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
    quantize_(layer, Int8WeightOnlyConfig())
    return layer


def torchao_4_bit():
    from torchao.quantization import to_nf4

    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)
    return layer


BASES = {
    "packed": Packed,
    "4-bit": lambda: bitsandbytes("Linear4bit", compress_statistics=False),
    "4-bit, nested": lambda: bitsandbytes("Linear4bit", quant_type="nf4"),
    "8-bit": lambda: bitsandbytes("Linear8bitLt", has_fp16_weights=False, threshold=6.0),
    "torchao 8-bit": torchao_int8,
    "torchao 4-bit": torchao_4_bit,
}
each_base = pytest.mark.parametrize("base", [pytest.param(n, marks=[LIBRARIES] * (n != "packed")) for n in BASES])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = BASES[base](), nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


def build(run, base, make_optimizer=sgd):
    model = nn.Sequential(*(Adapted(base) for _ in range(3))).to(DEVICE)
    return run.prepare(model, make_optimizer([p for p in model.parameters() if p.requires_grad]), units=[Adapted])


def train(run, model, optimizer, steps=2):
    losses = []
    for _ in range(steps):
        losses.append(model(run.randn(3, WIDTH)).square().mean())
        run.backward(losses[-1])
        optimizer.step()
        optimizer.zero_grad()
    return [loss.detach() for loss in losses]


def output_of(model):
    with torch.no_grad():
        return model(torch.ones(2, WIDTH, device=DEVICE))


@pytest.mark.ranks(2)
@each_base
def test_the_losses_are_the_unsharded_runs_and_copies_are_whole(base):
    run = Run()
    plain, optimizer = build(run, base)
    expected = train(run, plain, optimizer), output_of(plain)
    run = ShardedRun(stage=3)
    with warnings.catch_warnings(action="error", category=zeroshard.ZeroshardWarning):
        model, optimizer = build(run, base)
        torch.testing.assert_close((train(run, model, optimizer, 2), output_of(model)), expected)

    bytes_each = {"packed": 5, "8-bit": 1.05, "torchao 8-bit": 1.05}.get(base, 0.6) * WIDTH**2 + 4 * 4 * WIDTH
    assert 0.8 < zeroshard.memory_report(model).bytes["parameters"]["device"] / (3 * bytes_each / 2) <= 1

    for (name, ours), theirs in zip(model.state_dict().items(), plain.state_dict().values(), strict=True):
        assert type(ours) is type(theirs), name
        if type(ours) is torch.Tensor:
            torch.testing.assert_close(ours, theirs)
    duplicate = copy.deepcopy(model)
    zeroshard.release(model)
    assert type(model[0].base.weight) is type(plain[0].base.weight)
    for whole in (model, duplicate):
        torch.testing.assert_close(output_of(whole), expected[1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{"offload_params": "cpu"}, {"on_disk": True}, {"overlap": False}])
def test_offloaded(options):
    matches_oracle(lambda run: train(run, *build(run, "packed"), steps=3), stage=3, **options)


@not_simulated("the simulated device cannot compile")
@pytest.mark.ranks(2, seconds=120)
@pytest.mark.parametrize("base", ["packed", "4-bit, nested", "torchao 8-bit"])
@pytest.mark.long
def test_compiled_blocks(base):
    def losses(run):
        model, optimizer = build(run, base)
        for block in model if run.sharded else ():
            block.compile(backend="aot_eager")
        return train(run, model, optimizer)

    torch.testing.assert_close(losses(ShardedRun(stage=3)), losses(Run()))


@each_base
def test_a_checkpoint_restores_every_part_on_other_ranks_and_stages(tmp_path, base):
    def save():
        run = ShardedRun(stage=3)
        model, optimizer = build(run, base, adamw)
        train(run, model, optimizer)
        zeroshard.save(tmp_path, model, optimizer, extra=output_of(model).cpu())

    def load(stage):
        run = ShardedRun(stage=stage)
        torch.manual_seed(1 + run.rank)
        model, optimizer = build(run, base, adamw)
        first = output_of(model)
        dist.broadcast(others := first.clone(), 0)
        assert torch.equal(first, others)
        torch.testing.assert_close(zeroshard.load(tmp_path, model, optimizer), output_of(model).cpu())

    on_ranks(2, save)
    on_ranks(3, load, 3)
    on_ranks(2, load, 2)


@LIBRARIES
@pytest.mark.ranks(2, seconds=120)
def test_from_pretrained_quantises_within_sharded_init(tmp_path):
    import peft
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 50}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(tmp_path)
    dist.barrier()

    def load():
        quantised = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantised)

    def loop(run):
        if run.sharded:
            with zeroshard.sharded_init():
                base = load()
            assert "ShardedParameter" in str(type(base.model.layers[0].mlp.up_proj.weight).__mro__)
        else:
            base = load()
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear")).train()
        model, optimizer = run.prepare(model, sgd([p for p in model.parameters() if p.requires_grad]), units=None)
        losses = []
        for _ in range(3):
            tokens = run.tokens(50, 1, 6)
            losses.append(model(tokens, labels=tokens).loss)
            run.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
        return losses

    matches_oracle(loop, stage=3)


@pytest.mark.ranks(2)
def test_what_stays_whole_is_named_with_its_size():
    class Opaque(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs or {})

    model = nn.Linear(3, 3).to(DEVICE)
    model.table = Opaque(torch.ones(100_000, device=DEVICE), requires_grad=False)
    with pytest.warns(zeroshard.ZeroshardWarning, match=r"stay whole on every rank: table \(400.0 KB\)"):
        zeroshard.prepare(model, stage=3)


@LIBRARIES
@pytest.mark.ranks(1, seconds=120)
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
        {"load_in_8bit": True},
    ],
    ids=["double quantisation", "stored as floats", "8 bits"],
)
def test_an_export_in_bf16_casts_the_plain_weights_and_no_quantisation_data(tmp_path, settings):
    import transformers
    from safetensors.torch import load_file

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, mlp_bias=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    options = {"quantization_config": transformers.BitsAndBytesConfig(**settings), "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options)
    expected = {
        name: value.clone() if "_proj" in name and not name.endswith("bias") else value.bfloat16()
        for name, value in model.state_dict().items()
    }
    zeroshard.prepare(model, stage=3)
    zeroshard.export(tmp_path / "live", model, dtype="bf16")
    zeroshard.save(tmp_path / "checkpoint", model)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "later"), "--dtype", "bf16"]) == 0

    for folder in ("live", "later"):
        exported = load_file(tmp_path / folder / "model.safetensors")
        torch.testing.assert_close(exported, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.ranks(2)
def test_a_state_dict_has_frozen_bytes_of_an_odd_number():
    model = nn.Linear(3, 3).to(DEVICE)
    codes = torch.arange(33 * 33, device=DEVICE).to(torch.int8)
    model.codes = nn.Parameter(codes.clone(), requires_grad=False)
    zeroshard.prepare(model, stage=3)
    assert torch.equal(model.state_dict()["codes"], codes)


@pytest.mark.ranks(2)
@each_base
def test_they_are_streamed_as_they_are_stored_while_they_are_offloaded(base):
    run = ShardedRun(stage=3)
    model, _ = build(run, base)
    expected, output = copy.deepcopy(model.state_dict()), output_of(model)
    with zeroshard.offloaded(model):
        streamed = dict(zeroshard.stream_weights(model, dtype=torch.bfloat16))
    assert list(streamed) == list(expected) and torch.equal(output_of(model), output)
    for name, tensor in expected.items():
        assert type(streamed[name]) is type(tensor), name
        if type(tensor) is torch.Tensor:
            assert torch.equal(streamed[name], tensor if ".base." in name else tensor.bfloat16()), name


@LIBRARIES
@pytest.mark.ranks(2)
@pytest.mark.parametrize("base", ["4-bit", "4-bit, nested", "8-bit", "torchao 8-bit"])
def test_adapters_are_merged_into_a_dequantised_copy(base):
    import peft

    torch.manual_seed(0)
    model = nn.Sequential(BASES[base](), BASES[base]())
    plain = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False))
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    config._register_custom_module({type(model[0]): peft.tuners.lora.Linear})
    model = peft.get_peft_model(model, config)
    expected = output_of(model)
    zeroshard.prepare(model, stage=3)
    plain.load_state_dict(dict(zeroshard.stream_weights(model, merge_adapters=True)))
    assert (output_of(plain.to(DEVICE)) - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(output_of(model), expected)
