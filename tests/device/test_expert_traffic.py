"""What `autoep_size` saves on the network, for a model with the proportions of Qwen3-30B-A3B."""

import json

import pytest
import simdevice
import torch
import torch.distributed as dist

import zeroshard

# Every width is 1/32 of that model's, so a layer has 1/1024 of its weights. 128 tokens then stand for 4,096 a rank.
# Three layers stand for its 48, and the vocabulary shrinks with them.
SIZES = {"hidden_size": 64, "moe_intermediate_size": 24, "head_dim": 4, "num_hidden_layers": 3, "vocab_size": 297}
COUNTS = {"num_experts": 128, "num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4}
TOKENS = 128


def bytes_of_a_step(path):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", use_cache=False, **SIZES, **COUNTS)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to("sim")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    zeroshard.prepare(model, optimizer, config=path)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        tokens = torch.randint(SIZES["vocab_size"], (1, TOKENS)).to("sim")
        with simdevice.counting() as counts:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    zeroshard.release(model)
    dist.all_reduce(sent := torch.tensor(counts.total("network_bytes"), device="sim"))
    return sent.item()


@pytest.mark.long
@pytest.mark.ranks(8, seconds=400)
def test_divided_experts_send_a_quarter_of_stage_3s_bytes(tmp_path):
    path = tmp_path / f"{dist.get_rank()}.json"
    settings = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
    path.write_text(json.dumps(settings))
    whole = bytes_of_a_step(path)
    path.write_text(json.dumps(settings | {"expert_parallel": {"enabled": True, "autoep_size": 8}}))
    divided = bytes_of_a_step(path)
    assert divided < whole / 4
