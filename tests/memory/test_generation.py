"""At stage 3, passes without gradients keep what they have gathered, while there is room."""

from unittest import mock

import pytest
import torch
from support.models import LanguageModel, prepared, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE, SIMULATED
from torch import nn

from zeroshard.engine.engine import engine_of
from zeroshard.memory.buffer import Tiers


def generate(model, tokens):
    text = torch.arange(3, device=DEVICE)
    with torch.no_grad():
        for _ in range(tokens):
            text = torch.cat([text, model(text)[-1:].argmax(1)])
        return model(text)


def unsharded(model):
    return [bucket.unsharded is not None for bucket in engine_of(model, "a test").buckets]


def gathers_of(model, function):
    transport = engine_of(model, "a test").context.transport
    with mock.patch.object(transport, "all_gather_on_demand", wraps=transport.all_gather_on_demand) as gather:
        function()
    return gather.call_count


@pytest.mark.ranks(2)
def test_a_loop_of_passes_gathers_the_model_twice_and_any_models_training_frees_it():
    run = ShardedRun(stage=3)
    model, _ = prepared(run, LanguageModel())
    other = prepared(run, LanguageModel())
    one_pass = gathers_of(model, lambda: generate(model, 0))
    assert not any(unsharded(model))

    train(run, *other, steps=1)
    assert gathers_of(model, lambda: generate(model, 6 + run.rank)) <= 2 * one_pass
    assert all(unsharded(model))
    run.backward(other[0](torch.arange(3, device=DEVICE)).sum())
    assert not any(unsharded(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("free", [0, 3000, 10**9])
def test_generations_between_steps_and_edits_see_the_weights_of_their_time(free):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(tied=True))
        seen = [generate(model, 3)]
        train(run, model, optimizer, steps=1)
        seen.append(generate(model, 3))
        model.blocks[1].up.weight.data.mul_(2)
        seen.append(generate(model, 3))
        if run.sharded:
            assert (any(unsharded(model)), all(unsharded(model))) == (free > 0, free > 3000)
        return seen

    with mock.patch.object(Tiers, "free_bytes", lambda *_: free):
        matches_oracle(loop, stage=3)


@pytest.mark.ranks(1, 2)
def test_an_edit_that_takes_no_agreement_reaches_the_next_generation():
    def loop(run):
        model, _ = prepared(run, LanguageModel())
        generate(model, 3)
        model.blocks[1].up.weight.data.mul_(2)
        return generate(model, 3)

    matches_oracle(loop, stage=3, shard_size=1)


@pytest.mark.ranks(2)
def test_kept_weights_go_when_memory_runs_short():
    model, _ = prepared(ShardedRun(stage=3), LanguageModel())
    generate(model, 2)
    assert all(unsharded(model))
    with mock.patch.object(Tiers, "free_bytes", lambda *_: 0):
        generate(model, 2)
    assert not any(unsharded(model))


@pytest.mark.skipif(not SIMULATED, reason="only an accelerator raises when its memory is full")
@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("on_rank_0_alone", [False, True])
def test_a_larger_pass_that_fits_only_without_the_kept_weights_gets_their_memory(on_rank_0_alone):
    import simdevice

    plain = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(24)), nn.Linear(128, 1024, bias=False))
    large = torch.randn(1500, 128)
    expected = plain(large)[-1].detach()
    run = ShardedRun(stage=3, units=[nn.Linear])
    model, _ = prepared(run, plain)
    large = large.to(DEVICE)
    simdevice.set_capacity(torch.accelerator.memory_allocated() + 1500 * (1024 + 128) * 4 + 1_000_000)

    with torch.no_grad():
        for _ in range(3):
            model(large[:1])
        assert all(unsharded(model))
        if run.rank == 0 or not on_rank_0_alone:
            torch.testing.assert_close(model(large)[-1].cpu(), expected)
    run.backward(model(large[:1]).sum())


@pytest.mark.skipif(not SIMULATED, reason="only an accelerator raises when its memory is full")
@pytest.mark.ranks(2, fresh=True)
def test_passes_of_one_size_keep_only_what_their_activations_leave():
    import simdevice

    plain = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(24)), nn.Linear(128, 1024, bias=False))
    large = torch.randn(1500, 128)
    expected = plain(large)[-1].detach()
    model, _ = prepared(ShardedRun(stage=3, units=[nn.Linear]), plain)
    large = large.to(DEVICE)
    # Half of the free memory would hold all the weights, and then leave too little for the output.
    simdevice.set_capacity(torch.accelerator.memory_allocated() + 1500 * (1024 + 128) * 4 + 1_000_000)
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(model(large)[-1].cpu(), expected)
    assert any(unsharded(model)) and not all(unsharded(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tied", [False, True])
def test_generate_gathers_a_llama_once_and_a_lone_pass_keeps_nothing(tied):
    import transformers

    def bytes_gathered(function):
        transport = engine_of(model, "a test").context.transport
        with mock.patch.object(transport, "all_gather_on_demand", wraps=transport.all_gather_on_demand) as gather:
            function()
        return sum(4 * call.args[0].split.numel for call in gather.call_args_list)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 6}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=tied, **sizes))
    nbytes = sum(param.nbytes for param in model.parameters())
    run = ShardedRun(stage=3, units=[type(model.model.layers[0])])
    model, optimizer = prepared(run, model)
    tokens = torch.arange(3, device=DEVICE)[None]
    for _ in range(2):
        train(run, model, optimizer, lambda *_: model(tokens, labels=tokens).loss, steps=1)
        assert bytes_gathered(lambda: model.generate(tokens, min_new_tokens=5, max_new_tokens=5)) < 1.1 * nbytes

    train(run, model, optimizer, lambda *_: model(tokens, labels=tokens).loss, steps=1)
    with torch.no_grad():
        assert bytes_gathered(lambda: model(tokens)) < 1.1 * nbytes + tied * model.lm_head.weight.nbytes
    assert not any(unsharded(model))
