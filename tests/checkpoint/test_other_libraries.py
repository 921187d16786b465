"""Checkpoints of DeepSpeed and of torch.distributed.checkpoint, and exports as transformers would save them."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support.checkpoints import assert_same, on_first_rank, refused
from support.models import adamw, mlp, prepared, train
from support.oracle import ShardedRun
from support.paths import DEVICE, SIMULATED
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import zeroshard
from zeroshard.checkpoint.exporting import export_checkpoint

DEEPSPEEDS = Path(__file__).parent / "deepspeed"
CASES = ["1-AdamW", "2-SGD", "3-AdamW"]
RANK_1 = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"


def job(case, **options):
    """The model and the optimizer of tests/integrations/scripts/for_deepspeed.py."""
    model = nn.ModuleDict({name: nn.Linear(7, 7) for name in ("frozen", "hidden", "seldom")})
    model.embedding, model.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
    model.head.weight = model.embedding.weight
    model.frozen.requires_grad_(False)
    model.register_buffer("calls", torch.zeros((), dtype=torch.long))
    groups = [{"params": [p for p in model.to(DEVICE).parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.SGD(groups, momentum=0.5) if "SGD" in case else torch.optim.AdamW(groups)
    return zeroshard.prepare(model, optimizer, **options)


def halfway(case):
    return torch.load(DEEPSPEEDS / f"{case}.pt")["halfway"]


def on_host(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("stage", [1, 3])
def test_deepspeeds_checkpoint_loads_on_other_ranks(case, stage):
    model, optimizer = job(case, stage=stage)
    extra = zeroshard.load(DEEPSPEEDS / case, model, optimizer)

    torch.testing.assert_close(on_host(model), halfway(case), rtol=0, atol=0)
    assert (extra["epoch"], extra["global_steps"], extra["args"].note) == (5, 3, "kept")
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(0.05, 0.1), (0.05, 0.0)]
    state = optimizer.state[model.hidden.weight]
    assert sorted(state) == (["momentum_buffer"] if "SGD" in case else ["exp_avg", "exp_avg_sq", "step"])
    assert model.frozen.weight not in optimizer.state


@pytest.mark.ranks(2)
def test_the_optimizers_state_is_the_same_from_either_of_deepspeeds_layouts():
    states = []
    for case in ("1-AdamW", "3-AdamW"):
        model, optimizer = job(case, stage=3)
        zeroshard.load(DEEPSPEEDS / case / "global_step3", model, optimizer)
        states.append(optimizer.state_dict()["state"])
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("case", CASES)
def test_deepspeeds_checkpoint_exports(tmp_path, case):
    export_checkpoint(DEEPSPEEDS / case, tmp_path)

    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), halfway(case), rtol=0, atol=0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    values = torch.load(DEEPSPEEDS / "3-AdamW.pt")["halfway"]["embedding.weight"].view(-1)[30:32]
    content[content.index(values.numpy().tobytes())] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "missing": (Path.unlink, "rank_1_mp_rank_00_optim_states.pt is missing"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:900]), "rank_1_.*cannot read it"),
    "a flipped bit": (flip_a_weight, "rank_1_.*CRC"),
    "of another save": (lambda path: shutil.copy(DEEPSPEEDS / "1-AdamW" / RANK_1, path), "rank_1_.*not of the same"),
    "left from more ranks": (lambda path: shutil.copy(path, str(path).replace("rank_1", "rank_3")), "rank_3_.*not of"),
    "tensor parallel": (lambda path: shutil.copy(path, str(path).replace("rank_00", "rank_01")), "split by tensors"),
    "with code": (lambda path: torch.save({"x": Trap(path.parent / "ran")}, path), "would call posix.mkdir"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_of_deepspeeds_is_named_and_nothing_changes(tmp_path, damage):
    spoil, message = DAMAGE[damage]
    on_first_rank(lambda: spoil(shutil.copytree(DEEPSPEEDS / "3-AdamW", tmp_path / "copy") / RANK_1))
    model, optimizer = job("AdamW", stage=3)
    before = on_host(model)

    with refused(message):
        zeroshard.load(tmp_path / "copy", model, optimizer)
    with refused(message):
        export_checkpoint(tmp_path / "copy", tmp_path / f"out-{dist.get_rank()}")
    assert_same(on_host(model), before)
    assert not optimizer.state and not list(tmp_path.rglob("ran"))


@pytest.mark.ranks(2)
def test_another_optimizer_than_deepspeeds_is_refused():
    with refused("another optimizer than SGD"):
        zeroshard.load(DEEPSPEEDS / "3-AdamW", *job("SGD"))


@pytest.mark.skipif(SIMULATED, reason="torch's checkpoints send objects over the device")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_fsdp2s_distributed_checkpoint_loads_by_torchs_calls(tmp_path, stage):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    run = ShardedRun(stage=stage)
    theirs = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    their_optimizer = adamw(theirs.parameters())
    train(run, theirs, their_optimizer, steps=2)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(theirs, their_optimizer), strict=True)), checkpoint_id=tmp_path
    )

    model, optimizer = prepared(run, mlp(), adamw)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    for pair in ((theirs, their_optimizer), (model, optimizer)):
        train(ShardedRun(), *pair, steps=2)
    expected = {name: value.full_tensor() for name, value in theirs.state_dict().items()}
    torch.testing.assert_close(dict(model.state_dict()), expected)


def transformer(kind):
    import transformers

    sizes = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    more = {"mixtral": {"num_local_experts": 3}, "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 5}}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **more.get(kind, {}))
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.ranks(2, seconds=120)
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_neox"])
def test_an_export_has_the_keys_that_save_pretrained_writes(tmp_path, kind):
    on_first_rank(lambda: transformer(kind).save_pretrained(tmp_path / "theirs"))
    model, _ = zeroshard.prepare(transformer(kind).to(DEVICE), stage=3)
    zeroshard.export(tmp_path / "live", model)
    zeroshard.save(tmp_path / "checkpoint", model)
    on_first_rank(lambda: export_checkpoint(tmp_path / "checkpoint", tmp_path / "later"))

    theirs = load_file(tmp_path / "theirs" / "model.safetensors")
    assert theirs.keys() != model.state_dict().keys()
    for folder in ("live", "later"):
        torch.testing.assert_close(load_file(tmp_path / folder / "model.safetensors"), theirs, rtol=0, atol=0)
