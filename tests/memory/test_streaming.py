"""`stream_weights` gives the state dict's values. tests/device has its bytes and its memory."""

import copy
import importlib.util
import itertools

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, adamw, prepared, train
from support.oracle import STAGES, ShardedRun
from support.paths import DEVICE
from torch import nn

import zeroshard

pytestmark = pytest.mark.ranks(2)
needs_peft = pytest.mark.skipif(importlib.util.find_spec("peft") is None, reason="needs peft")


def with_a_buffer():
    model = LanguageModel(width=33, tied=True)
    model.register_buffer("mean", torch.rand(3))
    model.register_buffer("count", torch.tensor(7))
    return model


def in_dtype(state, dtype):
    return {name: value.to(dtype) if dtype and value.is_floating_point() else value for name, value in state.items()}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_it_gives_the_weights_of_plain_pytorch_as_plain_copies(stage, dtype):
    torch.manual_seed(0)
    plain = with_a_buffer().to(DEVICE)
    run = ShardedRun(stage=stage)
    model, optimizer = prepared(run, copy.deepcopy(plain))
    streamed = list(zeroshard.stream_weights(model, dtype=dtype))
    train(run, model, optimizer)

    assert [name for name, _ in streamed] == list(plain.state_dict())
    assert all(type(tensor) is torch.Tensor and not tensor.requires_grad for _, tensor in streamed)
    torch.testing.assert_close(dict(streamed), in_dtype(plain.state_dict(), dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 2, "precision": "bf16"},
        {"stage": 3, "precision": "bf16", "offload_optimizer": "cpu"},
        {"stage": 3, "precision": "fp16", "loss_scale": 4.0},
        {"stage": 2, "compress_traffic": True, "precision": "bf16"},
        {"stage": 3, "compress_traffic": True, "compact_state": True},
        {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk"},
    ],
    ids=str,
)
def test_after_each_step_it_gives_the_masters_in_bf16(options, tmp_path):
    run = ShardedRun(offload_dir=tmp_path, **options)
    model, optimizer = prepared(run, with_a_buffer(), adamw)
    for _ in range(3):
        train(run, model, optimizer, steps=1)
        streamed = dict(zeroshard.stream_weights(model, dtype=torch.bfloat16))
        torch.testing.assert_close(streamed, in_dtype(model.state_dict(), torch.bfloat16), rtol=0, atol=0)


@pytest.mark.parametrize("leavers", [(0, 1), (0,), (1,)], ids=str)
@pytest.mark.parametrize("then", ["a barrier", "training"])
def test_leaving_the_loop_early_hangs_nobody(leavers, then):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, LanguageModel())
    expected = copy.deepcopy(model.state_dict())
    stream = zeroshard.stream_weights(model)
    seen = dict(itertools.islice(stream, 3 if run.rank in leavers else None))
    if then == "a barrier":
        del stream
        dist.all_reduce(torch.ones(1, device=DEVICE))
    train(run, model, optimizer)
    torch.testing.assert_close(seen, {name: expected[name] for name in seen}, rtol=0, atol=0)
    assert len(seen) == (3 if run.rank in leavers else len(expected))


def test_a_step_within_the_loop_and_a_wrong_dtype_are_refused():
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, LanguageModel())
    with pytest.raises(zeroshard.ZeroshardError, match="have changed"):
        for _ in zeroshard.stream_weights(model):
            train(run, model, optimizer, steps=1)
    with pytest.raises(zeroshard.ZeroshardError, match="floating-point"):
        zeroshard.stream_weights(model, dtype=torch.int8)


def with_adapters(base, kind="LoraConfig", **settings):
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(base, getattr(peft, kind)(**settings))
    for param in model.parameters():
        if param.requires_grad:
            nn.init.normal_(param, std=0.1)
    return model


def gpt2():
    import transformers

    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=29, n_embd=16, n_layer=2, n_head=2))


def untied():
    torch.manual_seed(0)
    return LanguageModel()


@needs_peft
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (untied, {"target_modules": ["up", "embed"], "modules_to_save": ["head"], "use_rslora": True, "r": 3}),
        (gpt2, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    ],
    ids=["linear layers, an embedding and a saved module", "transposed weights"],
)
def test_merged_weights_are_pefts_and_the_base_is_not_edited(stage, build, settings):
    expected = with_adapters(build(), **settings).to(DEVICE).merge_and_unload().state_dict()
    model, _ = zeroshard.prepare(with_adapters(build(), **settings).to(DEVICE), stage=stage)
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(dict(zeroshard.stream_weights(model, merge_adapters=True)), dict(expected))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with model.disable_adapter():
        disabled = dict(zeroshard.stream_weights(model, merge_adapters=True))
    torch.testing.assert_close(disabled, dict(build().to(DEVICE).state_dict()), rtol=0, atol=0)


@needs_peft
@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [("LoraConfig", {"use_dora": True}, "Dora"), ("IA3Config", {"feedforward_modules": []}, "ia3")],
)
def test_an_adapter_that_cannot_be_folded_is_refused_by_name(kind, settings, words):
    model, _ = zeroshard.prepare(with_adapters(untied(), kind, target_modules=["up"], **settings).to(DEVICE), stage=3)
    with pytest.raises(zeroshard.ZeroshardError, match=rf"blocks\.2\.up has .*{words}.*cannot fold"):
        zeroshard.stream_weights(model, merge_adapters=True)
