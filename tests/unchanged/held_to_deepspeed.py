"""Scripts with a DeepSpeed config, which must give what they give under DeepSpeed.

On the CPU, Accelerate gives DeepSpeed only one rank.
"""

import os

import accelerate
import torch
import torch.distributed as dist
import transformers
from torch import nn

from unchanged.jobs import (
    arguments,
    case,
    engine_steps,
    engine_weights,
    llama,
    load,
    mlp,
    outputs,
    plugin,
    regression,
    sgd,
    steps,
    trained,
    weights,
)


@case(oracle="deepspeed", ranks=1)
def script_leaves_clearing_the_gradients_to_deepspeed(job):
    own = accelerate.Accelerator(deepspeed_plugin=plugin(job))
    model = mlp()
    model, optimizer = own.prepare(model, sgd(model))
    for _ in range(3):
        own.backward(regression(job, model))
        optimizer.step()
    return outputs(model)


@case(oracle="deepspeed", ranks=1)
def script_leaves_the_files_scheduler_to_deepspeed(job):
    sections = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "eps": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 4}},
    }
    own = accelerate.Accelerator(deepspeed_plugin=plugin(job, **sections))
    model = mlp()
    optimizer = accelerate.utils.DummyOptim(model.parameters(), lr=0.02)
    model, optimizer, _ = own.prepare(model, optimizer, accelerate.utils.DummyScheduler(optimizer))
    steps(job, own, model, optimizer, count=4)
    return outputs(model)


@case(oracle="deepspeed", ranks=1)
def plugin_that_names_no_clipping_clips_as_accelerate_has_it(job):
    own = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(zero_stage=job.stage))
    own.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 6
    model = mlp()
    model, optimizer = own.prepare(model, sgd(model))
    steps(job, own, model, optimizer, lambda job, model: 5 * regression(job, model))
    return outputs(model)


@case(oracle="deepspeed")
def two_engines_share_one_backward_with_accumulation(job):
    encoder = job.engine(nn.Sequential(nn.Linear(7, 7)), gradient_accumulation_steps=2)
    decoder = job.engine(mlp(), gradient_accumulation_steps=2)
    for _ in range(4):
        decoder.backward(regression(job, lambda x: decoder(encoder(x))))
        decoder.step()
        encoder.step()
    return engine_weights(encoder, "encoder ") | engine_weights(decoder)


@case(oracle="deepspeed", ranks=1)
def script_tells_the_launchers_plugin_its_batch_size(job):
    if job.side == "deepspeed":  # as `accelerate launch` does with a DeepSpeed file
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE=str(job.stage))
    own = accelerate.Accelerator()
    own.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 6
    model = mlp()
    model, optimizer = own.prepare(model, sgd(model))
    steps(job, own, model, optimizer)
    return outputs(model)


@case(oracle="deepspeed", ranks=1)
def script_calls_the_engine_that_prepare_returns(job):
    own = accelerate.Accelerator(deepspeed_plugin=plugin(job))
    model = mlp()
    model, optimizer = own.prepare(model, sgd(model))
    steps(job, own, model, optimizer)
    model.save_checkpoint("checkpoint", "last", {"epoch": 1})
    return outputs(model) | {"norm": float(model.get_global_grad_norm())}


@case(oracle="deepspeed")
def weights_are_sent_out_under_their_ds_shape(job):
    import deepspeed

    engine = job.engine(mlp())
    engine_steps(job, engine)
    sent = {}
    for name, param in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([param], enabled=job.stage == 3):
            sent[name] = torch.empty(param.ds_shape if job.stage == 3 else param.shape).copy_(param.data)
    return sent


@case(oracle="deepspeed")
def loop_logs_the_optimizers_scale_and_overflow(job):
    engine = job.engine(mlp())
    engine_steps(job, engine)
    return engine_weights(engine) | {"scale": engine.optimizer.cur_scale, "overflow": engine.optimizer.overflow}


@case(oracle="deepspeed", tolerance=0.03)
def output_meets_a_bf16_tensor_outside_the_model(job):
    table = torch.randn(3, 5).bfloat16()
    engine = job.engine(mlp(), bf16={"enabled": True})
    engine_steps(
        job, engine, lambda job, engine: (engine(job.randn(6, 7).bfloat16()) @ table).float().square().mean() / 10
    )
    return engine_weights(engine)


@case(oracle="deepspeed")
def blocks_use_deepspeeds_activation_checkpointing(job):
    import deepspeed

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](deepspeed.checkpointing.checkpoint(self[1], self[0](x)))

    engine = job.engine(Checkpointed(nn.Linear(7, 7), nn.Sequential(nn.Linear(7, 7), nn.Tanh()), nn.Linear(7, 3)))
    engine_steps(job, engine)
    return engine_weights(engine)


@case(oracle="deepspeed")
def checkpoint_is_turned_into_fp32_weights_by_the_script(job):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine = job.engine(mlp())
    engine_steps(job, engine)
    engine.save_checkpoint("checkpoint")
    dist.barrier()
    return dict(get_fp32_state_dict_from_zero_checkpoint("checkpoint"))


@case(oracle="deepspeed", stages="3")
def cache_is_emptied_between_rollout_and_training(job):
    engine = job.engine(mlp())
    for _ in range(2):
        engine_steps(job, engine, count=1)
        engine.empty_partition_cache()
    return engine_weights(engine)


def accumulate(job, engine, before=lambda: None, between=lambda: None, count=6):
    for _ in range(count):
        before()
        engine.backward(regression(job, engine))
        between()
        engine.step()
    return engine_weights(engine)


@case(oracle="deepspeed", stages="0123")
def gradients_are_cleared_before_each_micro_batch(job):
    found = {}
    for way in ("engine", "optimizer", "module", "zeros"):
        engine = job.engine(mlp(), gradient_accumulation_steps=3)
        owner = {"engine": engine, "optimizer": engine.optimizer}.get(way, engine.module)
        clear = (lambda: engine.module.zero_grad(set_to_none=False)) if way == "zeros" else owner.zero_grad  # noqa: B023
        found |= {f"{way} {name}": value for name, value in accumulate(job, engine, clear).items()}
    return found


@case(oracle="deepspeed", stages="123")
def script_clips_and_clears_between_backward_and_step(job):
    engine = job.engine(mlp())

    def between():
        nn.utils.clip_grad_norm_(engine.parameters(), 0.01)
        engine.zero_grad()

    return accumulate(job, engine, between=between, count=3)


@case(oracle="deepspeed", stages="123")
def plain_backward_and_the_engines_share_a_window(job):
    engine = job.engine(mlp(), gradient_accumulation_steps=2)
    for number in range(6):
        loss = regression(job, engine)
        engine.backward(loss) if number % 3 else loss.backward()
        engine.step()
    return engine_weights(engine)


@case(oracle="deepspeed", stages="0123")
def script_counts_the_micro_batches_itself(job):
    engine = job.engine(mlp(), gradient_accumulation_steps=2, managed_gradient_accumulation=False)
    for passes in (2, 3, 1):
        for _ in range(passes):
            engine.backward(regression(job, engine))
        engine.step()
    return engine_weights(engine) | {"steps": engine.global_steps, "samples": engine.global_samples}


@case(oracle="deepspeed", stages="023")
def script_steps_the_returned_optimizer(job):
    engine = job.engine(mlp(), gradient_clipping=0.1)
    for _ in range(3):
        engine.backward(regression(job, engine))
        engine.optimizer.step()
        engine.optimizer.zero_grad()
    return engine_weights(engine)


@case(oracle="deepspeed")
def loss_scale_falls_and_grows_and_ends_the_run_at_its_floor(job):
    """The weights are left out: in a step that doubles the scale, DeepSpeed divides the gradients by the new one."""
    fp16 = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 2, "min_loss_scale": 2}
    engine = job.engine(mlp(), fp16=fp16)
    scales = []
    try:
        for number, spoilt in enumerate([0] * 5 + [1, 0, 1, 0, 0, 0] + [1] * 9):
            loss = engine(job.randn(6, 7).half()).float().square().mean() * (torch.nan if spoilt else 1)
            engine.backward(loss) if number % 2 else engine.scale(loss).backward()
            engine.step()
            scales.append(engine.optimizer.loss_scaler.cur_scale)
    except Exception as error:
        assert "loss scale" in str(error)
    return {"scales": torch.tensor(scales), "skipped": engine.skipped_steps}


@case(oracle="deepspeed")
def run_is_resumed_with_a_longer_schedule_and_without_its_frozen_weights(job):
    def start(total):
        torch.manual_seed(0)
        model = mlp()
        model[0].requires_grad_(False)
        schedule = {"warmup_max_lr": 0.1, "warmup_num_steps": 2, "total_num_steps": total}
        optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], 0.1, 0.9)
        return job.engine(model, optimizer, scheduler={"type": "WarmupDecayLR", "params": schedule})

    first = start(4)
    engine_steps(job, first, count=4)
    first.save_checkpoint("checkpoint", exclude_frozen_parameters=True)
    second = start(12)
    second.load_checkpoint("checkpoint", load_module_strict=False)
    engine_steps(job, second, count=4)
    return engine_weights(second) | {"rate": second.get_lr()[0], "steps": second.global_steps}


@case(oracle="deepspeed", stages="2")
def script_builds_deepspeeds_schedules_and_moves_them(job):
    from deepspeed.runtime import lr_schedules

    found = {}
    for name, settings in {
        "WarmupLR": (0.0, 0.1, 10),
        "WarmupDecayLR": (20, 0.0, 0.1, 4),
        "WarmupCosineLR": (20, 0.1, 4),
        "OneCycle": (0.01, 0.1, 0.0, 4),
        "LRRangeTest": (0.01, 3),
    }.items():
        optimizer = torch.optim.Adam(mlp().parameters(), 0.05)
        schedule = getattr(lr_schedules, name)(optimizer, *settings)
        rates = []
        for position in (None, None, 5, None, 2):
            schedule.step(position)
            rates += [optimizer.param_groups[0]["lr"], schedule.last_batch_iteration]
        found[name] = torch.tensor(rates)
    engine_steps(job, job.engine(mlp()), count=1)
    return found


@case(oracle="deepspeed", stages="3")
def gradients_weights_and_moments_are_read_and_set(job):
    from deepspeed import utils

    model = nn.Sequential(nn.Linear(7, 8), nn.Linear(8, 3))  # DeepSpeed sets only what the ranks divide evenly
    engine = job.engine(model, torch.optim.Adam(model.parameters(), 0.01, eps=0.01))
    engine_steps(job, engine, count=1)
    engine.backward(regression(job, engine))
    weight = model[0].weight
    grad = utils.safe_get_full_grad(weight)
    utils.safe_set_full_grad(weight, 2 * grad)
    utils.safe_set_full_optimizer_state(weight, torch.ones_like(grad), "exp_avg")
    utils.safe_set_full_fp32_param(weight, utils.safe_get_full_fp32_param(weight) / 2)
    engine.step()
    return engine_weights(engine) | {"grad": grad}


@case(oracle="deepspeed", stages="3")
def modifier_rank_loads_a_state_dict_and_an_address_is_read(job):
    import ctypes

    import deepspeed

    engine = job.engine(mlp())
    with deepspeed.zero.GatheredParameters(engine.module.parameters(), modifier_rank=0):
        if job.rank == 0:
            engine.module.load_state_dict(mlp().state_dict())
    weight = engine.module[2].weight
    with deepspeed.zero.GatheredParameters([weight]):
        first = ctypes.c_float.from_address(weight.data[1:].data_ptr()).value
    engine_steps(job, engine)
    return engine_weights(engine) | {"first": first}


@case(oracle="deepspeed", ranks=1)
def accelerate_accumulates_by_the_plugin_and_ignores_the_scripts_clipping_and_clearing(job):
    own = accelerate.Accelerator(deepspeed_plugin=plugin(job, gradient_accumulation_steps=3, gradient_clipping=0.3))
    model = mlp()
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    model, optimizer, schedule = own.prepare(model, optimizer, schedule)
    norms = []
    for _ in range(9):
        with own.accumulate(model):
            optimizer.zero_grad()
            own.backward(regression(job, model))
            if own.sync_gradients:
                norms.append(float(own.clip_grad_norm_(model.parameters(), 0.01)))
            optimizer.step()
            schedule.step()
    settings = own.deepspeed_config
    return outputs(model) | {"norms": torch.tensor(norms), "batch": settings["train_micro_batch_size_per_gpu"]}


@case(oracle="deepspeed", ranks=1)
def trainer_takes_deepspeeds_clipping_and_decays_an_unused_layer(job):
    class Mine(transformers.Trainer):
        def create_optimizer(self, *args, **kwargs):
            self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), lr=0.5)
            return self.optimizer

    class Spare(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.spare = mlp(), nn.Linear(3, 3)

        def forward(self, x):
            return {"loss": 9 * self.used(x).square().mean()}

    optimizer = {"type": "AdamW", "params": {"lr": "auto", "eps": 0.01, "weight_decay": 0.5, "torch_adam": True}}
    config = job.deepspeed(optimizer=optimizer)
    del config["gradient_clipping"]
    args = arguments(
        deepspeed=config, use_cpu=False, max_grad_norm=0.2, weight_decay=0.5, gradient_accumulation_steps=2
    )
    done = Mine(Spare(), args, train_dataset=[{"x": job.randn(7)} for _ in range(16)])
    done.train()
    import deepspeed

    stages = args.deepspeed_plugin.zero_stage, done.accelerator.state.deepspeed_plugin.zero_stage
    with deepspeed.zero.GatheredParameters(list(done.model.parameters())):
        return weights(done.model) | {"stages": torch.tensor(stages), "is 3": args.hf_deepspeed_config.is_zero3()}


@case(oracle="deepspeed", stages="123")
def step_with_a_nan_on_one_rank_is_skipped_in_fp32(job):
    engine = job.engine(mlp(), scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 4}})
    for factor in (1, 1, torch.nan if job.rank else 1, 1):
        engine.backward(regression(job, engine) * factor)
        engine.step()
    return engine_weights(engine) | {"skipped": engine.skipped_steps}


@case(oracle="deepspeed")
def ranks_with_their_own_seeds_keep_their_buffers(job):
    torch.manual_seed(job.rank)
    model = nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3))
    model[1].running_mean.normal_()
    engine = job.engine(model)
    engine_steps(job, engine)
    return engine_weights(engine)


@case(oracle="deepspeed", stages="2")
def engine_loads_the_data_and_builds_from_the_scripts_functions(job):
    import deepspeed

    model = mlp()
    config = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 3}
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=lambda params: torch.optim.SGD(params, 0.1),
        model_parameters=model.parameters(),
        training_data=torch.utils.data.TensorDataset(torch.randn(22, 7), torch.randn(22, 3)),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        config=config | {"zero_optimization": {"stage": job.stage}, "zero_allow_untested_optimizer": True},
    )
    for inputs, targets in (*loader, *loader):
        engine.backward(nn.functional.mse_loss(engine(inputs), targets))
        engine.step()
    return engine_weights(engine) | {"steps": engine.global_steps}


@case(llama, oracle="deepspeed", ranks=1, stages="3")
def trainers_engine_makes_the_final_saves(job, path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    config = job.deepspeed()
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    done = trained(load(path), arguments(deepspeed=config, use_cpu=False))
    done.deepspeed.save_checkpoint("last")
    done.model_wrapped.save_16bit_model("final")
    states = {
        "gathered": done.accelerator.get_state_dict(done.deepspeed),
        "consolidated": done.model_wrapped._zero3_consolidated_16bit_state_dict(),
        "saved": torch.load("final/pytorch_model.bin"),
        "converted": get_fp32_state_dict_from_zero_checkpoint("last", "global_step3"),
    }
    return {f"{how} {name}": value for how, state in states.items() for name, value in state.items()}


@case(oracle="deepspeed", ranks=1)
def accelerate_ends_each_epoch_with_a_short_window_and_goes_back_to_a_saved_state(job):
    settings = {"gradient_accumulation_steps": 3, "gradient_clipping": 1.0, "train_micro_batch_size_per_gpu": "auto"}
    own = accelerate.Accelerator(deepspeed_plugin=plugin(job, **settings))
    model = mlp()
    optimizer = sgd(model)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(22, 7), torch.randn(22, 3)), 3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    model, optimizer, loader, scheduler = own.prepare(model, optimizer, loader, scheduler)
    for before_the_epoch in (os.mkdir, own.save_state, own.load_state):
        before_the_epoch("state")
        for inputs, targets in loader:
            with own.accumulate(model):
                own.backward(5 * nn.functional.mse_loss(model(inputs), targets))
                optimizer.step()
                scheduler.step()
    return outputs(model) | {"steps": model.global_steps, "rate": scheduler.get_last_lr()[0]}
