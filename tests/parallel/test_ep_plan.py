"""transformers' own plans for expert parallelism, which a config file's `autoep_size` applies."""

import json

import pytest
import torch
import torch.distributed as dist
from support import meshes
from support.frameworks import held
from support.meshes import adamw, assert_norms, assert_weights, oracle, prepared, train, world
from support.paths import DEVICE, not_simulated

import zeroshard
from zeroshard import ZeroshardError
from zeroshard.integrations import deepspeed

pytestmark = [pytest.mark.ranks(4, seconds=170), pytest.mark.long]
_LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 4}
# With 32 experts, the 32 tokens of a step leave several without any.
FAMILIES = {
    "mixtral": {"num_local_experts": 32},
    "qwen3_moe": {"num_experts": 32, "moe_intermediate_size": 6, "tie_word_embeddings": True},
    "qwen2_moe": {"num_experts": 32, "moe_intermediate_size": 6, "shared_expert_intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 32, "head_dim": 4},
    "deepseek_v3": {"n_routed_experts": 32, "moe_intermediate_size": 6, "first_k_dense_replace": 1, **_LATENT},
}


def mixture(family="mixtral", seed=0, experts="eager", **changes):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 16, "num_hidden_layers": 2, "num_experts_per_tok": 2, **FAMILIES.get(family, {}), **changes}
    config = transformers.AutoConfig.for_model(family, use_cache=False, initializer_range=0.2, **sizes)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts).to(DEVICE)


def config(folder, size=2, stage=3, **more):
    path = folder / f"config-{dist.get_rank()}.json"
    experts = {"enabled": True, "autoep_size": size}
    path.write_text(json.dumps({"zero_optimization": {"stage": stage}, "expert_parallel": experts} | more))
    return path


def stack_of(model):
    return model.model.layers[-1].mlp.experts.down_proj


@pytest.mark.parametrize(
    ("family", "ways", "stage"),
    [("mixtral", 2, 3), ("qwen3_moe", 4, 3), ("qwen2_moe", 2, 2), ("gpt_oss", 4, 1), ("deepseek_v3", 2, 3)],
)
def test_it_trains_and_exports_as_the_unsplit_model(family, ways, stage, tmp_path):
    plain = mixture(family)
    weights, norms = oracle(plain)
    meshes.cross_entropy(plain(meshes.batch(0)), meshes.batch(0)).backward()
    assert not stack_of(plain).grad.flatten(1).any(1).all(), "every expert has a token"

    settings = config(tmp_path, ways, stage, gradient_clipping=0)
    model, optimizer = prepared(mixture(family, seed=dist.get_rank()), config=settings)
    assert len(stack_of(model).to_local()) == 32 // ways
    assert_norms(train(model, optimizer, world()), norms, 1e-4)
    zeroshard.export(tmp_path / "out", model)
    assert_weights(type(model).from_pretrained(tmp_path / "out", experts_implementation="eager"), weights, 1e-4)


def test_a_rank_whose_experts_get_no_token_at_all(tmp_path):
    def lopsided():
        model = mixture("gpt_oss", num_hidden_layers=1)
        with torch.no_grad():
            model.model.layers[0].mlp.router.bias[:8] += 100
        return model

    weights, norms = oracle(lopsided())
    model, optimizer = prepared(lopsided(), config=config(tmp_path, 4))
    assert_norms(train(model, optimizer, world()), norms, 1e-4)
    assert_weights(model, weights, 1e-4)


def test_a_model_that_is_built_sharded_never_holds_more_than_its_shards_and_resumes_on_another_size(tmp_path):
    weights, norms = oracle(mixture(), adamw, steps=range(4))
    seen = []
    for number, size in enumerate([2, 4, 1, 2]):
        with zeroshard.sharded_init(config(tmp_path, size)):
            model = mixture(seed=number)
        optimizer = adamw(model.parameters())
        zeroshard.prepare(model, optimizer)
        assert held(model, "parameters") < 0.3
        if number:
            zeroshard.load(tmp_path / "checkpoint", model, optimizer)
        seen += train(model, optimizer, world(), steps=[number])
        zeroshard.save(tmp_path / "checkpoint", model, optimizer)
    assert_norms(seen, norms, 1e-4)
    assert_weights(model, weights, 1e-4)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"offload_optimizer": "cpu", "offload_params": "cpu", "recompute": True}, 1e-4),
        ({"compact_state": True}, 0.02),
    ],
    ids=str,
)
def test_with_offload_and_compact_state(options, tolerance, tmp_path):
    weights, norms = oracle(mixture(), adamw, steps=range(2))
    model, optimizer = prepared(mixture(), adamw, config=config(tmp_path), **options)
    assert_norms(train(model, optimizer, world(), steps=range(2)), norms, 5 * tolerance)
    assert_weights(model, weights, 2 * tolerance)


def test_ranks_that_generate_sequences_of_different_lengths_wait_for_each_other(tmp_path):
    prompt = {"inputs": meshes.batch(0, world()), "max_new_tokens": 1 + dist.get_rank(), "do_sample": False}
    expected = mixture().eval().generate(**prompt, use_cache=True)
    model, _ = zeroshard.prepare(mixture().eval(), config=config(tmp_path))
    assert torch.equal(model.generate(**prompt, use_cache=True), expected)


@not_simulated("transformers does not know the simulated device")
def test_a_model_that_from_pretrained_has_split(tmp_path):
    """Its ranks share one batch."""
    from transformers.distributed import DistributedConfig

    plain = mixture()
    weights, norms = oracle(plain)
    plain.save_pretrained(tmp_path / "in")
    dist.barrier()

    def loaded(**sizes):
        split = DistributedConfig(ep_size=4, **sizes)
        return type(plain).from_pretrained(tmp_path / "in", distributed_config=split, experts_implementation="eager")

    model, optimizer = prepared(loaded(tp_size=4, tp_plan={}).train())
    assert_norms(train(model, optimizer), norms, 1e-4)
    assert_weights(model, weights, 1e-4)
    with pytest.raises(ZeroshardError, match=r"FSDP has sharded it.*autoep_size"):
        prepared(loaded(fsdp_size=4))


def test_deepspeeds_engine(tmp_path):
    weights, _ = oracle(mixture())
    settings = config(tmp_path, stage=2, train_batch_size=meshes.BATCH, gradient_clipping=meshes.MAX_NORM)
    model = mixture()
    engine, *_ = deepspeed.initialize(model=model, optimizer=meshes.sgd(model.parameters()), config=str(settings))
    for step in range(3):
        tokens = meshes.batch(step, world())
        engine.backward(meshes.cross_entropy(engine(tokens), tokens))
        engine.step()
    engine.save_16bit_model(tmp_path)
    model.save_pretrained(tmp_path / "own")
    dist.barrier()
    saved = torch.load(tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(saved, dict(weights), atol=1e-4, rtol=0, check_device=False)
    assert_weights(type(model).from_pretrained(tmp_path / "own"), weights, 1e-4)


def test_what_cannot_be_split_is_refused(tmp_path):
    with pytest.raises(ZeroshardError, match="autoep_size=2, but Sequential has no experts with an ep_plan"):
        prepared(meshes.network(), config=config(tmp_path))
    with pytest.raises(ZeroshardError, match="LlamaForCausalLM has no experts"):
        prepared(mixture("llama"), config=config(tmp_path))
    with pytest.raises(ZeroshardError, match="does not divide the job's 4 ranks"):
        prepared(mixture(), config=config(tmp_path, size=3))
    with pytest.raises(ZeroshardError, match=r"does not divide the 6 experts of model\.layers\.0"):
        prepared(mixture(num_local_experts=6), config=config(tmp_path, size=4))
    with pytest.raises(ZeroshardError, match="also autotp_size"):
        prepared(mixture(), config=config(tmp_path, tensor_parallel={"autotp_size": 2}))
