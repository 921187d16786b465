"""Run by `zeroshard launch --config`: the same three steps in each framework, none of which is given any config."""

import sys

sys.modules["deepspeed"] = None  # as if it were not installed

import pytorch_lightning as pl  # noqa: E402  (the standalone copy; the other tests use `lightning`)
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

import zeroshard  # noqa: E402
from zeroshard.integrations.accelerate import Accelerator, DummyOptim  # noqa: E402
from zeroshard.integrations.lightning import ZeroStrategy  # noqa: E402
from zeroshard.integrations.transformers import Trainer, TrainingArguments  # noqa: E402

# Each step sees all the samples, half on each rank, so the order of the data does not matter.
X = torch.randn(8, 32, generator=torch.Generator().manual_seed(1))
STEPS = 3


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().sum(1).mean()}

    def training_step(self, batch, index):
        return self(batch)

    def configure_optimizers(self):
        return None


def plain(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(STEPS):
        model(X)["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()


def prepare(model):
    model, optimizer = zeroshard.prepare(model)
    for _ in range(STEPS):
        model(X[torch.distributed.get_rank() :: 2])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def accelerate(model):
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(model, DummyOptim(model.parameters()), DataLoader(X, batch_size=4))
    for _ in range(STEPS):
        for x in loader:
            accelerator.backward(model(x)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def transformers(model):
    settings = {"learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0.25, "save_strategy": "no"}
    args = TrainingArguments("out", max_steps=STEPS, per_device_train_batch_size=4, **settings)
    Trainer(model, args, train_dataset=[{"x": x} for x in X]).train()


def lightning(model):
    settings = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_checkpointing": False}
    pl.Trainer(strategy=ZeroStrategy(), max_epochs=STEPS, **settings).fit(model, DataLoader(X, batch_size=4))


results = {}
for train in (plain, accelerate, prepare, transformers, lightning):
    train(model := Model())
    result = dict(model.state_dict())
    if train is not plain:
        held = sum(zeroshard.memory_report(model).bytes["parameters"].values())
        result["share held"] = held / sum(4 * param.numel() for param in model.parameters())
    results["plain PyTorch" if train is plain else train.__name__] = result
if torch.distributed.get_rank() == 0:
    torch.save(results, "results.pt")
