import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from support.frameworks import assert_same, held, network, new_script, samples, written
from support.models import adamw, mlp, sgd
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import zeroshard
from zeroshard import ZeroshardError
from zeroshard.integrations.lightning import ZeroStrategy

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore")]


class Regression(L.LightningModule):
    """Its steps never call `forward`, and it has a parameter of its own."""

    def __init__(self, make_optimizer=adamw):
        super().__init__()
        self.net, self.gain = network(), nn.Parameter(torch.ones(2))
        self.make_optimizer, self.losses = make_optimizer, []

    def forward(self, x):
        return self.net(x) * self.gain

    def training_step(self, batch, index):
        loss = F.mse_loss(self.net(batch[0]) * self.gain, batch[1])
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch, index):
        self.log("error", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Adversaries(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.losses = False, []
        self.generator, self.critic = mlp(5, 2), mlp(2, 1)

    def forward(self, x):
        return self.generator(x)

    def training_step(self, batch, index):
        def criticise():
            return F.softplus(self.critic(self(batch[0]))).mean() + F.softplus(-self.critic(batch[1])).mean()

        def generate():
            return F.softplus(-self.critic(self(batch[0]))).mean()

        for optimizer, loss_of in zip(self.optimizers(), (criticise, generate), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss := loss_of())
                self.clip_gradients(optimizer, 0.3, "norm")
                optimizer.step()
            self.losses.append(loss.detach())

    def configure_optimizers(self):
        return sgd(self.critic.parameters()), adamw(self.generator.parameters())


def ours(stage=3, **options):
    return ZeroStrategy(stage=stage, **{"units": [nn.Linear]} | options)


def trainer_for(strategy, **changes):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    settings = {"max_epochs": 2, "enable_checkpointing": "callbacks" in changes} | quiet | changes
    return L.Trainer(accelerator="cpu", devices=2, strategy=strategy, **settings)


def loader():
    return DataLoader(samples(), batch_size=4)


def weights(module):
    """Parameters alone: after its last step, DDP has not yet given the other ranks rank 0's buffers."""
    state = module.state_dict()
    return {name: state[name] for name, _ in module.named_parameters()}


@pytest.mark.parametrize(
    ("options", "make_optimizer", "clip_by"),
    [
        ({"stage": 1}, sgd, "norm"),
        ({"stage": 2}, adamw, "value"),
        ({"stage": 3}, adamw, "norm"),
        ({"stage": 3, "units": None}, sgd, "norm"),
    ],
)
def test_fit_validate_and_predict_equal_ddp(options, make_optimizer, clip_by):
    results = []
    for strategy in (ours(**options), DDPStrategy()):
        with new_script():
            module = Regression(make_optimizer)
            clipping = {"gradient_clip_val": 0.2, "gradient_clip_algorithm": clip_by}
            trainer = trainer_for(strategy, accumulate_grad_batches=2, **clipping)
            trainer.fit(module, loader(), loader())
            errors = trainer.callback_metrics["error"], trainer.validate(module, loader(), verbose=False)
            results.append((module.losses, errors, trainer.predict(module, loader()), dict(module.state_dict())))
    assert_same(*results)


def test_state_is_sharded_even_while_accumulating():
    shares = []

    class Watchdog(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            shares.append((held(module, "gradients"), held(module, "parameters"), held(module, "optimizer") / 2))

    with new_script():
        trainer = trainer_for(ours(), accumulate_grad_batches=2, callbacks=[Watchdog()], enable_checkpointing=False)
        trainer.fit(Regression(), loader())
    assert all(0 < max(column) < 0.8 for column in zip(*shares, strict=True)), shares


@pytest.mark.parametrize("options", [{"stage": 2, "units": None}, {"stage": 3, "units": None}, {"stage": 3}], ids=str)
def test_manual_optimization_with_two_optimizers_equals_ddp(options):
    results = []
    for strategy in (ours(**options), DDPStrategy(find_unused_parameters=True)):
        with new_script():
            module = Adversaries()
            trainer_for(strategy, max_epochs=1).fit(module, loader())
            results.append((module.losses, weights(module)))
    assert_same(*results)


def sharded():
    return ours(sharded_checkpoints=True)


@pytest.mark.parametrize(
    ("saver", "resumer"), [(ours, ours), (ours, DDPStrategy), (DDPStrategy, ours), (sharded, lambda: ours(2))]
)
def test_checkpoints_rotate_open_and_resume(tmp_path, saver, resumer):
    with new_script():
        module = Regression()
        keep = ModelCheckpoint(tmp_path, "{epoch}", monitor="step", mode="max", save_top_k=2)
        trainer_for(saver(), max_epochs=3, callbacks=[keep]).fit(module, loader())
        expected = module.losses[-5:], weights(module)
    names = ["epoch=1.ckpt", "epoch=2.ckpt"]
    assert sorted(os.listdir(tmp_path)) == sorted(names + [f"{name}.zeroshard" for name in names if saver is sharded])
    assert_same(weights(Regression.load_from_checkpoint(tmp_path / "epoch=2.ckpt")), expected[1], tolerance=0)
    with new_script():
        module = Regression()
        trainer_for(resumer(), max_epochs=3).fit(module, loader(), ckpt_path=tmp_path / "epoch=1.ckpt")
        assert_same((module.losses, weights(module)), expected)


def test_the_best_checkpoint_is_validated_after_fit(tmp_path):
    with new_script():
        module, best = Regression(), ModelCheckpoint(tmp_path, monitor="error", mode="max")
        trainer = trainer_for(ours(), max_epochs=3, callbacks=[best])
        trainer.fit(module, loader(), loader())
        assert trainer.callback_metrics["error"] != best.best_model_score
        [metrics] = trainer.validate(module, loader(), ckpt_path="best", verbose=False)
        assert metrics["error"] == pytest.approx(best.best_model_score.item(), rel=1e-5)


def test_a_second_trainer_may_use_another_stage_and_release_ends_it():
    results = []
    for strategies in ((ours(3), ours(1)), (DDPStrategy(), DDPStrategy())):
        with new_script():
            module = Regression(sgd)
            for strategy in strategies:
                trainer_for(strategy, max_epochs=1).fit(module, loader())
            if isinstance(strategy, ZeroStrategy):
                assert held(module, "parameters") >= 1
                zeroshard.release(module)
            results.append(dict(module.named_parameters()))
    assert_same(*results)


def test_configure_model_builds_shard_by_shard_and_resumes(tmp_path):
    class Late(Regression):
        def __init__(self):
            super().__init__()
            self.net = None

        def configure_model(self):
            if self.net is None:
                torch.manual_seed(0)
                self.net = network()

        def on_load_checkpoint(self, checkpoint):  # after configure_model, and before the strategy prepares it
            self.built_whole = type(self.net[0].weight) is nn.Parameter

    results = []
    for make in (ours, DDPStrategy):
        with new_script():
            first, second = Late(), Late()
            trainer = trainer_for(make(), max_epochs=1)
            trainer.fit(first, loader())
            trainer.save_checkpoint(tmp_path / "late.ckpt")
            trainer = trainer_for(make())
            trainer.fit(second, loader(), ckpt_path=tmp_path / "late.ckpt")
            results.append((first.losses, second.losses, trainer.validate(second, loader(), verbose=False)))
            assert second.built_whole == (make is DDPStrategy)
    assert_same(*results)


def test_bf16_stays_near_ddp():
    results = []
    for strategy in (ours(), DDPStrategy()):
        with new_script():
            module = Regression(sgd)
            trainer_for(strategy, max_epochs=1, precision="bf16-mixed").fit(module, loader())
            results.append((module.losses, weights(module)))
            assert not isinstance(strategy, ZeroStrategy) or strategy.zero.precision == "bf16"
    assert_same(*results, tolerance=0.02)


def test_fp16_backs_its_scale_off_as_under_ddp_and_each_resumes_the_others(tmp_path):
    def fit(strategy, epochs, **kwargs):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**21))
        module, trainer = Regression(sgd), trainer_for(strategy, max_epochs=epochs, plugins=[plugin])
        trainer.fit(module, loader(), **kwargs)
        trainer.save_checkpoint(tmp_path / f"{type(strategy).__name__}-{epochs}.ckpt")
        return trainer.precision_plugin.scaler.get_scale(), weights(module)

    results = []
    for strategy in (ours(), DDPStrategy()):
        with new_script():
            results.append(fit(strategy, 2))
    assert 2**11 < results[0][0] < 2**21
    assert_same(*results, tolerance=0.01)
    for strategy, other in ((ours(), "DDPStrategy"), (DDPStrategy(), "ZeroStrategy")):
        with new_script():
            assert fit(strategy, 2, ckpt_path=tmp_path / f"{other}-2.ckpt")[0] == results[0][0]


def test_a_file_gives_the_optimizer_the_schedule_the_clipping_and_the_accumulation(tmp_path):
    class FromFile(Regression):
        def configure_optimizers(self):
            return None

    class ByHand(Regression):
        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 0.5, 1, 0.75, 0.5, 0.25].__getitem__)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    schedule = {"warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": "auto", "warmup_type": "linear"}
    file = written(
        tmp_path / "ds.json",
        zero_optimization={"stage": 3},
        train_batch_size=16,
        train_micro_batch_size_per_gpu=4,
        gradient_clipping=0.2,
        optimizer={"type": "SGD", "params": {"lr": 0.03, "momentum": 0.8}},
        scheduler={"type": "WarmupDecayLR", "params": schedule},
    )
    results, by_hand = [], {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
    for cls, strategy, changes in ((FromFile, ZeroStrategy(file), {}), (ByHand, DDPStrategy(), by_hand)):
        with new_script():
            module = cls()
            trainer_for(strategy, **changes).fit(module, loader())
            results.append((module.losses, weights(module)))
    assert_same(*results)


def test_a_file_that_names_no_clipping_does_not_clip(tmp_path):
    class Steep(Regression):
        def training_step(self, batch, index):
            return 5 * super().training_step(batch, index)

    results = []
    for strategy in (ZeroStrategy(written(tmp_path / "ds.json", zero_optimization={"stage": 2})), DDPStrategy()):
        with new_script():
            module = Steep(sgd)
            trainer_for(strategy, max_steps=2).fit(module, loader())
            results.append(weights(module))
    assert_same(*results)


def test_contradictions_are_refused():
    cases = [
        ("argument accumulation_steps=2", {"gradient_accumulation_steps": 4}, {"accumulate_grad_batches": 2}),
        ("argument max_grad_norm=0.2", {"gradient_clipping": 1}, {"gradient_clip_val": 0.2}),
        ("argument precision='bf16'", {"fp16": {"enabled": True}}, {"precision": "bf16-mixed"}),
        ("argument micro_batch_size=4", {"train_micro_batch_size_per_gpu": 8}, {}),
    ]
    for message, config, changes in cases:
        with new_script(), pytest.raises(ZeroshardError, match=message):
            trainer_for(ZeroStrategy(config), **changes).fit(Regression(), loader())
    with pytest.raises(ZeroshardError, match="Did you mean `stage`"):
        ZeroStrategy(stag=3)


def test_stock_fabric_trains_a_prepared_model():
    results = []
    for make_model in (lambda: zeroshard.prepare(network(), stage=3, units=[nn.Linear])[0], network):
        with new_script():
            fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
            fabric.launch()
            inner = make_model()
            model, optimizer = fabric.setup(inner, sgd(inner.parameters()))
            for index, (x, y) in enumerate(fabric.setup_dataloaders(DataLoader(samples(), batch_size=4))):
                with fabric.no_backward_sync(model, enabled=index % 2 == 1):
                    fabric.backward(F.mse_loss(model(x), y))
                if index % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append(dict(inner.state_dict()))
    assert_same(*results)
