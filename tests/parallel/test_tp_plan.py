"""transformers' own plans for tensor parallelism, which a config file's `autotp_size` applies."""

import json

import pytest
import torch
import torch.distributed as dist
from support import meshes
from support.meshes import assert_norms, assert_weights, mesh_of, oracle, prepared, train
from support.paths import DEVICE, not_simulated

import zeroshard
from zeroshard.integrations import deepspeed

pytestmark = [pytest.mark.ranks(4, seconds=150), pytest.mark.long]
FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 4},  # it all-reduces the gradients of its norms in a hook
    "phi3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 4},
}


def language_model(family="llama", seed=0):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=16, num_hidden_layers=2, use_cache=False, initializer_range=0.2, **sizes, **FAMILIES[family]
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(DEVICE)


def config(folder, size=2, stage=3, **more):
    path = folder / f"config-{dist.get_rank()}.json"
    path.write_text(
        json.dumps({"zero_optimization": {"stage": stage}, "tensor_parallel": {"autotp_size": size}} | more)
    )
    return path


def batches():
    """The group that divides them. Neighbouring ranks share one."""
    return mesh_of(dp=2, tp=2).get_group("dp")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_evaluates_and_exports_as_the_unsplit_model(family, tmp_path):
    weights, norms = oracle(language_model(family))
    model, optimizer = prepared(language_model(family, seed=dist.get_rank()), config=config(tmp_path))
    assert isinstance(model.lm_head.weight, meshes.DTensor)
    assert_norms(train(model, optimizer, batches()), norms, 1e-4)
    zeroshard.export(tmp_path / "out", model)
    exported = type(model).from_pretrained(tmp_path / "out", experts_implementation="eager").to(DEVICE)
    assert_weights(exported, weights, 1e-4)
    with torch.no_grad():
        prompt = {"inputs": meshes.batch(9), "max_new_tokens": 3, "use_cache": True, "do_sample": False}
        assert torch.equal(model.eval().generate(**prompt), exported.generate(**prompt))
        torch.testing.assert_close(
            model.eval()(meshes.batch(9)).logits, exported(meshes.batch(9)).logits, atol=1e-4, rtol=0
        )


@not_simulated("transformers does not know the simulated device")
def test_a_model_that_from_pretrained_has_split(tmp_path):
    import transformers

    plain = language_model()
    weights, norms = oracle(plain)
    plain.save_pretrained(tmp_path / "in")
    dist.barrier()
    split = transformers.distributed.DistributedConfig(tp_size=4)
    model = type(plain).from_pretrained(tmp_path / "in", distributed_config=split).train()
    model, optimizer = prepared(model, process_group=mesh_of(dp=1, tp=4)["dp"], precision="fp32")
    assert_norms(train(model, optimizer), norms, 1e-4)
    model.save_pretrained(tmp_path / "out")
    assert_weights(type(plain).from_pretrained(tmp_path / "out"), weights, 1e-4)


def test_deepspeeds_engine_divides_the_data_between_the_replicas(tmp_path):
    weights, _ = oracle(language_model())
    settings = config(tmp_path, stage=2, train_batch_size=meshes.BATCH, gradient_clipping=meshes.MAX_NORM)
    model = language_model()
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=meshes.sgd(model.parameters()), config=str(settings), training_data=range(8)
    )
    firsts = [None] * 4
    dist.all_gather_object(firsts, next(iter(loader)).tolist())
    assert firsts[0] == firsts[1] and sorted(firsts[0] + firsts[2]) == list(range(8))
    for step in range(3):
        tokens = meshes.batch(step, batches())
        engine.backward(meshes.cross_entropy(engine(tokens), tokens))
        engine.step()
    engine.save_checkpoint(tmp_path / "checkpoint")
    engine.load_checkpoint(tmp_path / "checkpoint")
    engine.save_16bit_model(tmp_path)
    dist.barrier()
    saved = torch.load(tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(saved, dict(weights), atol=1e-4, rtol=0, check_device=False)


def test_what_cannot_be_split_is_refused(tmp_path):
    with pytest.raises(zeroshard.ZeroshardError, match="autotp_size=2, but Sequential has no tp_plan"):
        prepared(meshes.network(), config=config(tmp_path))
    with pytest.raises(zeroshard.ZeroshardError, match="does not divide the job's 4 ranks"):
        prepared(language_model(), config=config(tmp_path, size=3))
    model, optimizer = prepared(language_model(), config=config(tmp_path))
    with pytest.raises(zeroshard.ZeroshardError, match=r"their inputs differ.* rank // 2"):
        train(model, optimizer, meshes.world())
