"""`as_dict()` of both reports, and how it reaches each framework's own logger."""

import accelerate
import lightning as L
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.loggers import CSVLogger
from support.frameworks import network, new_script, samples, written
from support.models import adamw
from torch.nn import functional as F
from torch.utils.data import DataLoader

import zeroshard
from zeroshard.integrations.accelerate import Accelerator
from zeroshard.integrations.lightning import ZeroStrategy
from zeroshard.integrations.transformers import Trainer, TrainingArguments

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore")]


def test_both_reports_are_flat_numbers():
    model = torch.nn.Linear(64, 64, bias=False)
    model, optimizer = zeroshard.prepare(model, adamw(model.parameters()), stage=3)
    assert zeroshard.step_report(model).as_dict() == {}
    for _ in range(3):
        model(torch.ones(64)).sum().backward()
        optimizer.step()

    report = zeroshard.step_report(model)
    steps, memory = report.as_dict(), zeroshard.memory_report(model).as_dict()
    assert all(type(value) in (int, float) for value in (*steps.values(), *memory.values()))
    assert steps["step"] == 3 and steps["forward"] == sorted(each.forward for each in report.steps)[1]
    assert (memory["stage"], memory["gradients_device"], memory["optimizer_disk"]) == (3, 4 * 64 * 64 // 2, 0)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.net(x), labels)}

    def training_step(self, batch, index):
        return self(*batch)["loss"]

    def configure_optimizers(self):
        return adamw(self.parameters())


def under_trainer(config, folder):
    logged = {}

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.setdefault(state.global_step, dict(logs))

    args = TrainingArguments(folder, max_steps=4, logging_steps=2, save_strategy="no", use_cpu=True, deepspeed=config)
    rows = [{"x": x, "labels": labels} for x, labels in samples()]
    Trainer(Regression(), args, train_dataset=rows, callbacks=[Logger()]).train()
    return logged


def under_accelerate(config, folder):
    logged = {}

    class Tracker(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "ours", False, None

        def log(self, values, step):
            logged[step] = values

    accelerator = Accelerator(zero=config, log_with=Tracker())
    accelerator.init_trackers("test")
    model = Regression()
    model, optimizer, loader = accelerator.prepare(model, adamw(model.parameters()), DataLoader(samples(), 5))
    for step, batch in enumerate(loader, 1):
        accelerator.backward(loss := model(*batch)["loss"])
        optimizer.step()
        if step % 2 == 0:
            accelerator.log({"loss": loss.item()}, step=step)
    return logged


def under_lightning(config, folder):
    logged = {}

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step):
            logged[step + 1] = metrics

    settings = {"max_steps": 4, "log_every_n_steps": 2, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(strategy=ZeroStrategy(config), accelerator="cpu", devices=2, logger=Logger(folder), **settings)
    trainer.fit(Regression(), DataLoader(samples(), 5))
    return logged


@pytest.mark.parametrize("train", [under_trainer, under_accelerate, under_lightning])
@pytest.mark.parametrize("keys", [("wall_clock_breakdown", "memory_breakdown"), ("wall_clock_breakdown",), ()], ids=len)
def test_the_reports_that_the_config_asks_for_reach_the_logger(train, keys, tmp_path):
    config = written(tmp_path / "ds.json", zero_optimization={"stage": 3}, **dict.fromkeys(keys, True))
    with new_script():
        logged = train(config, str(tmp_path))

    if dist.get_rank() == 0:
        assert [logged.get(step, {}).get("zeroshard/step/step") for step in (2, 4)] == ([2, 4] if keys else [None] * 2)
        assert logged.get(4, {}).get("zeroshard/memory/stage") == (3 if "memory_breakdown" in keys else None)
