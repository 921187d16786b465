"""A script for DeepSpeed, which knows nothing of zeroshard. It saves halfway, and `--resume` goes on from there.

With DeepSpeed itself it wrote tests/checkpoint/deepspeed, whose README says how.
"""

import argparse
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param  # noqa: F401  (scripts import what only some option uses)
from torch import nn

STEPS, PASSES, BATCH = 6, 2, 6


class Model(nn.Module):
    """It has tied, frozen and seldom used parameters, a buffer, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.embedding, self.frozen, self.hidden = nn.Embedding(11, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.seldom, self.head = nn.Linear(7, 7), nn.Linear(7, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, tokens, is_first_step):
        self.calls += 1
        x = self.hidden(self.frozen(self.embedding(tokens)).tanh())
        x = x + self.seldom(x) if is_first_step else x
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(1, 1).flatten())


def config(stage, optimizer):
    settings = {"lr": 0.05, "weight_decay": 0.1} | ({"momentum": 0.9} if optimizer == "SGD" else {"torch_adam": True})
    return {
        "train_batch_size": BATCH * PASSES,
        "gradient_accumulation_steps": PASSES,
        "gradient_clipping": 0.7,
        "optimizer": {"type": optimizer, "params": settings},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 3, "total_num_steps": 9},
        },
        "zero_optimization": {"stage": stage, "sub_group_size": 20},
        "zero_allow_untested_optimizer": True,
    }


def whole_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: value.detach().clone() for name, value in model.state_dict().items()}


def train(args, case):
    stage, optimizer = int(case[0]), case[2:]
    torch.manual_seed(0)
    first = Model()
    with deepspeed.zero.Init(config_dict_or_path=config(stage, optimizer), enabled=stage == 3):
        model = Model()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        if dist.get_rank() == 0:
            for param, values in zip(model.parameters(), first.parameters(), strict=True):
                param.data.copy_(values)
    groups = [
        {"params": [param for name, param in model.named_parameters() if "weight" in name]},
        {"params": [param for name, param in model.named_parameters() if "bias" in name], "weight_decay": 0.0},
    ]
    engine, _, _, scheduler = deepspeed.initialize(
        args, model, model_parameters=groups, config=config(stage, optimizer)
    )
    seen = {"losses": [], "norms": [], "rates": [], "boundaries": []}
    if args.resume:
        _, state = engine.load_checkpoint(Path(args.resume, case))
        assert (state["epoch"], state["args"].note) == (5, "kept") and engine.global_steps == STEPS // 2

    for step in range(engine.global_steps, STEPS):
        for number in range(PASSES):
            tokens = torch.randint(11, (BATCH, 4), generator=torch.Generator().manual_seed(10 * step + number))
            loss = engine(tokens[dist.get_rank() :: dist.get_world_size()], step == 0)
            share = engine.backward(loss).detach().clone()
            dist.all_reduce(share)
            seen["losses"].append(share.item() / dist.get_world_size())
            seen["boundaries"].append(engine.is_gradient_accumulation_boundary())
            engine.step()
        seen["norms"].append(float(engine.get_global_grad_norm()))
        seen["rates"].append(scheduler.get_last_lr()[0])
        if engine.global_steps == STEPS // 2:
            engine.save_checkpoint(case, client_state={"epoch": 5, "args": argparse.Namespace(note="kept")})
            seen["halfway"] = whole_weights(engine.module)
    seen["weights"] = whole_weights(engine.module)
    seen["counts"] = engine.global_steps, engine.global_samples, engine.train_batch_size()
    if dist.get_rank() == 0:
        torch.save(seen, f"{case}.pt")


parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("cases", nargs="+", help="such as 3-AdamW")
parser.add_argument("--resume")
parser.add_argument("--local_rank", type=int, default=-1)
arguments = parser.parse_args()
deepspeed.init_distributed("gloo")
for each in arguments.cases:
    train(arguments, each)
