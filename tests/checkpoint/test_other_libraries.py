"""Checkpoints of DeepSpeed and of torch.distributed.checkpoint, and exports as transformers would save them."""

import argparse
import copy
import os
import shutil
from importlib.metadata import version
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
from zeroshard.checkpoint import pickles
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
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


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


def rewrite(folder, pattern, change):
    for path in folder.rglob(pattern):
        content = copy.deepcopy(pickles.read(path))
        change(content)
        inner = content.get("optimizer_state_dict", {})
        for key in ("zero_stage", "param_slice_mappings", "loss_scaler"):  # objects of DeepSpeed's classes
            if not isinstance(inner.get(key), argparse.Namespace):
                inner.pop(key, None)
        torch.save(content, path)


def edited_copy(tmp_path, case, *changes):
    folder = shutil.copytree(DEEPSPEEDS / case, tmp_path / "copy")
    rewrite(folder, "*_states.pt", lambda content: None)
    for pattern, change in changes:
        rewrite(folder, pattern, change)


def at_step(steps, scheduled=None):
    schedule = {"last_batch_iteration": (scheduled or steps) - 1}
    return "*model_states.pt", lambda model: model.update(global_steps=steps, lr_scheduler=schedule)


def with_weights(change):
    def change_all(model):
        model["module"] = {key: change(value) if value.ndim else value for key, value in model["module"].items()}

    return "*model_states.pt", change_all


def with_optimizer(change, rank="*"):
    return f"*rank_{rank}_mp_rank_00_optim_states.pt", lambda file: change(file["optimizer_state_dict"])


def move_the_masters(optimizer):
    optimizer["single_partition_of_fp32_groups"][0].data.mul_(1.01)


def count_no_steps(optimizer):
    for state in optimizer["optimizer_state_dict"]["state"].values():
        del state["step"]


def scaler_at(steps, rank="*"):
    return with_optimizer(lambda optimizer: optimizer.update(loss_scaler=argparse.Namespace(cur_iter=steps)), rank)


IN_BF16 = with_weights(torch.Tensor.bfloat16)
NO_COUNTS = with_optimizer(count_no_steps)
TWO_SAVES = {
    "other weights": ("1-AdamW", [with_weights(lambda weight: weight * 1.0001)], "different values of"),
    "other 16-bit weights": ("2-SGD", [with_weights(lambda weight: weight * 1.002), IN_BF16], "different values of"),
    "one rank's masters": ("2-SGD", [IN_BF16, with_optimizer(move_the_masters, 2)], "rank_2_.*different values of"),
    "an earlier model": ("3-AdamW", [at_step(2)], "has taken 3 steps, and the model 2"),
    "a later model": ("3-AdamW", [at_step(4)], "has taken 3 steps, and the model 4"),
    "another rate": ("3-AdamW", [NO_COUNTS, at_step(6)], "its learning rate is 0.05"),
    "another scaler": ("3-AdamW", [NO_COUNTS, scaler_at(2)], "its loss scale has seen 2 steps"),
    "one rank's scaler": ("3-AdamW", [NO_COUNTS, scaler_at(3), scaler_at(2, 1)], "rank_1_.*not of the same save"),
}
ONE_SAVE = {
    "in 16 bits": ("2-SGD", [IN_BF16]),
    "converted to fp16": ("1-AdamW", [IN_BF16, with_weights(torch.Tensor.half)]),
    "with a new optimizer": ("1-AdamW", [at_step(50)]),
    "with a new optimizer and scheduler": ("3-AdamW", [at_step(50, scheduled=3)]),
    "with skips": ("3-AdamW", [("*model_states.pt", lambda model: model.update(global_steps=5, skipped_steps=2))]),
    "without counts": ("3-AdamW", [NO_COUNTS, scaler_at(3)]),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mix", TWO_SAVES)
def test_deepspeeds_files_of_two_saves_are_refused(tmp_path, mix):
    case, changes, message = TWO_SAVES[mix]
    on_first_rank(lambda: edited_copy(tmp_path, case, *changes))
    model, optimizer = job(case)
    before = on_host(model)

    for optimizers in (optimizer, None):
        with refused(message):
            zeroshard.load(tmp_path / "copy", model, optimizers)
    with refused(message):
        export_checkpoint(tmp_path / "copy", tmp_path / f"out-{dist.get_rank()}")
    assert_same(on_host(model), before)


@pytest.mark.parametrize("save", ONE_SAVE)
def test_deepspeeds_files_of_one_save_are_taken_though_they_differ(tmp_path, save):
    case, changes = ONE_SAVE[save]
    edited_copy(tmp_path, case, *changes)
    export_checkpoint(tmp_path / "copy", tmp_path / "out")

    assert torch.equal(
        load_file(tmp_path / "out" / "model.safetensors")["hidden.weight"], halfway(case)["hidden.weight"]
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("case", "kind"),
    [("3-AdamW", "SGD"), ("3-AdamW", "Adamax"), ("1-AdamW", "RAdam"), ("1-AdamW", "NAdam"), ("2-SGD", "RMSprop")],
)
def test_another_optimizer_than_deepspeeds_is_refused(case, kind):
    model, saved = job(case)
    optimizer = getattr(torch.optim, kind)([{"params": group["params"]} for group in saved.param_groups])
    with refused(f"another optimizer than {kind}"):
        zeroshard.load(DEEPSPEEDS / case, model, optimizer)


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
@pytest.mark.skipif(version("transformers").startswith("4."), reason="transformers 4 renames no key as it saves")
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
