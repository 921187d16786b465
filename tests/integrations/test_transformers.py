import contextlib
import os
import shutil
from importlib.util import find_spec

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from support.frameworks import assert_same, held, new_script, written
from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning
from zeroshard.cli.main import main
from zeroshard.integrations.transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.ranks(2, seconds=120)
_FIELDS = transformers.TrainingArguments.__dataclass_fields__
RECOMPUTING = next(name for name in ("activation_checkpointing", "gradient_checkpointing") if name in _FIELDS)


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 29, "n_positions": 8, "n_embd": 10, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))


def lora():
    config = peft.LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(gpt2(), config)


def texts(count, seed=1):
    """With unequal numbers of labels, so that the loss must be weighted over ranks and micro-batches."""
    rows = torch.randint(1, 29, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row.masked_fill(torch.arange(8) < row[0] % 5, -100)} for row in rows]


def arguments(folder, cls=transformers.TrainingArguments, **changes):
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "adam_epsilon": 0.01,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return cls(output_dir=str(folder), **settings | changes)


def trainer_for(stage, model, args, **kwargs):
    """A stage of None is transformers' own Trainer, under DDP."""
    kwargs = {"train_dataset": texts(20), "eval_dataset": texts(7, seed=2)} | kwargs
    if stage is None:
        return transformers.Trainer(model, args, **kwargs)
    zero = Config(stage=stage, units=[GPT2Block, nn.Embedding]) if isinstance(stage, int) else stage
    return Trainer(model, args, **kwargs, zero=zero)


def outcome(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    history = [{key: float(entry[key]) for key in keys if key in entry} for entry in trainer.state.log_history]
    return history, dict(trainer.model.state_dict())


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        (1, {"optim": "sgd"}),
        (2, {}),
        (3, {"optim": "sgd", RECOMPUTING: True}),
        (3, {"max_grad_norm": 0}),
        (3, {"optim": "adafactor", "learning_rate": 1e-4}),
    ],
    ids=str,
)
def test_train_evaluate_and_predict_equal_ddp(tmp_path, stage, changes):
    results = []
    for each in (stage, None):
        with new_script():
            trainer = trainer_for(each, gpt2(), arguments(tmp_path, eval_strategy="steps", eval_steps=2, **changes))
            trainer.train()
            results.append((outcome(trainer), trainer.predict(texts(5, seed=3)).predictions))
            if each == 3:
                assert 0 < held(trainer.model, "parameters") < 0.8
    assert_same(*results, tolerance=2e-3 if changes.get("optim") == "adafactor" else 1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_evaluating_first_and_training_twice_equal_ddp(tmp_path, stage):
    results = []
    for each in (stage, None):
        with new_script():
            model, args = gpt2(), arguments(tmp_path, max_steps=2)
            trainer = trainer_for(each, model, args)
            # transformers' own Trainer leaves out DDP for a model that it has evaluated, so it evaluates a twin.
            loss = (trainer if each else trainer_for(None, gpt2(), args)).evaluate()["eval_loss"]
            trainer.train()
            trainer.train()
            results.append((loss, outcome(trainer)))
    assert_same(*results)


@pytest.mark.parametrize(("saver", "loader"), [(3, 3), (2, 3), (None, 3)], ids=["sharded", "other stage", "from ddp"])
def test_a_resumed_run_ends_as_the_whole_one_and_checkpoints_rotate(tmp_path, saver, loader):
    with new_script():
        args = arguments(tmp_path / "whole", save_strategy="steps", save_steps=1, save_total_limit=3)
        trainer = trainer_for(saver, gpt2(dropout=0.2), args)
        trainer.train()
        expected = outcome(trainer)
    assert sorted(os.listdir(tmp_path / "whole")) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-4")
    assert_same(dict(opened.state_dict()), expected[1], tolerance=0)
    if dist.get_rank() == 0:
        shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "resumed/checkpoint-2")
    dist.barrier()
    with new_script():
        trainer = trainer_for(loader, gpt2(dropout=0.2), arguments(tmp_path / "resumed"))
        trainer.train(resume_from_checkpoint=True)
        assert_same(outcome(trainer), expected)


def test_a_run_goes_on_under_ddp_once_its_optimizer_is_exported(tmp_path):
    checkpoint = tmp_path / "checkpoint-2"
    with new_script():
        trainer_for(3, gpt2(), arguments(tmp_path, save_strategy="steps", save_steps=2)).train()
        if dist.get_rank() == 0:
            assert main(["export", str(checkpoint), str(checkpoint / "optimizer.pt"), "--optimizer"]) == 0
    results = []
    for start in (str(checkpoint), None):
        with new_script():
            trainer = trainer_for(None, gpt2(), arguments(tmp_path))
            trainer.args._setup_devices = torch.device("cpu")  # torch cannot load onto older Accelerate's "cpu:0"
            trainer.train(start)
            results.append(dict(trainer.model.state_dict()))
    assert_same(*results)


@pytest.mark.parametrize("make_model", [gpt2, lora])
def test_the_best_model_is_loaded_at_the_end_and_saved_as_under_ddp(tmp_path, make_model):
    results, every_step = [], {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    for stage in (3, None):
        with new_script():
            folder = tmp_path / str(stage)
            args = arguments(folder, **every_step, load_best_model_at_end=True, metric_for_best_model="early")
            steps = iter(range(0, -100, -1))
            trainer = trainer_for(stage, make_model(), args, compute_metrics=lambda _, at=steps: {"early": next(at)})
            trainer.train()
            assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
            trainer.save_model(folder / "final")
        if make_model is lora:
            saved = peft.PeftModel.from_pretrained(gpt2(), folder / "final")
        else:
            saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
        assert_same(dict(saved.state_dict()), outcome(trainer)[1], tolerance=0)
        results.append(outcome(trainer))
        files = {file.name: file.stat().st_size for file in (folder / "final").glob("*.safetensors")}
        results[-1] += (files,)
    assert_same(*results)


def test_a_model_loaded_under_sharded_init_trains_as_under_ddp(tmp_path):
    gpt2().save_pretrained(tmp_path / "start")
    dist.barrier()
    results = []
    for stage in (3, None):
        with new_script():
            args = arguments(tmp_path, max_steps=2)
            with zeroshard.sharded_init() if stage else contextlib.nullcontext():
                model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
            trainer = trainer_for(stage, model, args)
            trainer.train()
            results.append(outcome(trainer))
    assert_same(*results)


def test_lora_resumes_from_a_checkpoint_without_the_frozen_weights(tmp_path):
    with new_script():
        trainer = trainer_for(3, lora(), arguments(tmp_path, save_strategy="steps", save_steps=2))
        trainer.train()
        expected = outcome(trainer)
    assert [file.name for file in (tmp_path / "checkpoint-2").rglob("*.safetensors")] == ["adapter_model.safetensors"]
    with new_script():
        trainer = trainer_for(3, lora(), arguments(tmp_path))
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert_same(outcome(trainer), expected)


def test_a_subclass_such_as_seq2seq_trains_and_generates_as_under_ddp(tmp_path):
    class Sharded(Trainer, transformers.Seq2SeqTrainer):
        pass

    class Arguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):
        pass

    sizes = {"vocab_size": 29, "d_model": 10, "d_kv": 5, "d_ff": 11, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    sharded = Sharded, Arguments, {"deepspeed": {"zero_optimization": {"stage": 3}, "gradient_clipping": "auto"}}
    results = []
    for cls, args_cls, more in (sharded, (transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments, {})):
        with new_script():
            model = transformers.T5ForConditionalGeneration(config)
            args = arguments(tmp_path, args_cls, max_steps=2, predict_with_generate=True, **more)
            trainer = cls(model, args, train_dataset=texts(20))
            trainer.train()
            results.append((outcome(trainer), trainer.predict(texts(4), max_length=4).predictions))
            if cls is Sharded:
                assert 0 < held(model, "parameters") < 0.8
    assert_same(*results)


def all_auto(folder, **changes):
    content = {
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto", "initial_scale_power": 30},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
            | {"warmup_type": "linear"},
        },
    }
    batch = ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu")
    return written(folder / "ds.json", **content | dict.fromkeys(batch, "auto") | changes)


def test_a_deepspeed_file_is_filled_from_the_arguments(tmp_path):
    with new_script():
        args = arguments(tmp_path, TrainingArguments, deepspeed=all_auto(tmp_path), warmup_steps=2, use_cpu=False)
        trainer = Trainer(gpt2(), args, train_dataset=texts(20))
        trainer.train()
        assert type(trainer.lr_scheduler).__name__ == "WarmupDecayLR" and trainer.zero.stage == 3
        result = outcome(trainer)
    with new_script():
        model = gpt2()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.01, weight_decay=0.1)  # biases decay too
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 0.5, 1, 0.5].__getitem__)  # DeepSpeed's curve
        trainer = trainer_for(None, model, arguments(tmp_path), optimizers=(optimizer, schedule))
        trainer.train()
        assert_same(result, outcome(trainer))


def test_fp16_skips_overflows_without_moving_the_schedule_and_resumes_its_scale(tmp_path):
    file, settings = all_auto(tmp_path), {"fp16": True, "save_strategy": "steps", "save_steps": 3, "warmup_steps": 2}
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        with new_script():
            trainer = trainer_for(file, gpt2(), arguments(tmp_path, **settings))
            trainer.train(checkpoint)
            assert trainer.optimizer.loss_scale == 2**27  # the first of four overflows is forgiven
            assert trainer.lr_scheduler.last_epoch == 0
            assert_same(outcome(trainer)[1], dict(gpt2().state_dict()), tolerance=0)


def test_bf16_stays_near_ddp_under_autocast(tmp_path):
    results = []
    for stage in (3, None):
        with new_script():
            trainer = trainer_for(stage, gpt2(), arguments(tmp_path, bf16=True, max_steps=2, optim="sgd"))
            trainer.train()
            results.append(outcome(trainer))
            assert stage is None or trainer.zero.precision == "bf16"
    assert_same(*results, tolerance=0.02)


def test_ranks_on_cpus_find_each_other_without_use_cpu(tmp_path):
    with new_script():
        trainer = trainer_for(2, gpt2(), arguments(tmp_path, use_cpu=False))
        assert (trainer.args.world_size, trainer.args.process_index) == (2, dist.get_rank())


def test_contradictions_and_rivals_are_refused(tmp_path):
    cases = [
        ("contradicts the argument max_grad_norm=0.5", {"gradient_clipping": 1.0}, {}),
        ("contradicts the argument micro_batch_size=2", {"train_micro_batch_size_per_gpu": 8}, {}),
        ("contradicts the argument precision='bf16'", {"fp16": {"enabled": True}}, {"bf16": True}),
        ("contradicts the argument lr=0.05", {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, {}),
        ("train_batch_size.* is not 8", {"train_batch_size": 16}, {}),
        ("Use fp16=True or bf16=True", {}, {"bf16_full_eval": True}),
    ]
    for message, in_file, in_arguments in cases:
        with new_script(), pytest.raises(ZeroshardError, match=message):
            trainer_for(all_auto(tmp_path, **in_file), gpt2(), arguments(tmp_path, **in_arguments)).train()
    with new_script(), pytest.raises(ZeroshardError, match=r"clips the norm at 0\.5"):
        trainer_for(Config(max_grad_norm=2.0), gpt2(), arguments(tmp_path))
    with new_script(), pytest.warns(ZeroshardWarning, match="SGD, not AdamW"):
        model = gpt2()
        trainer_for(
            all_auto(tmp_path), model, arguments(tmp_path), optimizers=(torch.optim.SGD(model.parameters()), None)
        )


def test_the_stock_trainer_trains_a_prepared_model(tmp_path):
    results = []
    for make_model in (lambda: zeroshard.prepare(gpt2(), stage=3, units=[GPT2Block, nn.Embedding])[0], gpt2):
        with new_script():
            trainer = trainer_for(None, make_model(), arguments(tmp_path, optim="sgd"))
            trainer.train()
            assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
            results.append(outcome(trainer))
    assert_same(*results)


class Library(transformers.Trainer):
    """As TRL's trainers do, it names all its arguments."""

    def __init__(self, model, args, train_dataset):
        super().__init__(model, args, train_dataset=train_dataset)


def test_zero_is_taken_whichever_base_comes_first(tmp_path):
    for bases in ((Library, Trainer), (Trainer, Library)):
        with new_script():
            trainer = type("Both", bases, {})(gpt2(), arguments(tmp_path), texts(8), zero=Config(stage=3))
            assert trainer.zero.stage == trainer.accelerator.zero.stage == 3


def test_without_settings_those_of_sharded_init_apply(tmp_path):
    with new_script():
        with zeroshard.sharded_init(offload_optimizer="cpu"):
            model = gpt2()
        trainer = Trainer(model, arguments(tmp_path, max_steps=1), train_dataset=texts(8))
        trainer.train()
        assert (trainer.zero.stage, trainer.zero.offload_optimizer) == (3, "cpu")
        assert held(model, "parameters") < 0.8


def test_a_model_that_came_in_bf16_is_saved_so_and_resumes_from_its_masters(tmp_path):
    with new_script():
        args = arguments(tmp_path, bf16=True, max_steps=2, save_strategy="steps", save_steps=1)
        trainer = trainer_for(3, gpt2().bfloat16(), args)
        trainer.train()
        trainer.save_model(tmp_path / "by the trainer")
        if dist.get_rank() == 0:
            trainer.model.save_pretrained(tmp_path / "by itself")
        dist.barrier()
        masters = dict(trainer.model.state_dict())
        for name in ("by the trainer", "by itself", "checkpoint-2"):
            opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype="auto")
            assert_same(dict(opened.state_dict()), {key: value.bfloat16() for key, value in masters.items()}, 0)
        resumed = trainer_for(3, gpt2().bfloat16(), args)
        resumed.train(str(tmp_path / "checkpoint-1"))
        assert_same(dict(resumed.model.state_dict()), masters, 0)


class Projecting(torch.optim.SGD):
    """It keeps an object in its state that is not of its own package."""

    def step(self, closure=None):
        self.state[self.param_groups[0]["params"][0]]["projector"] = range(3)
        return super().step(closure)


def test_state_that_only_a_pickle_holds_is_named_at_the_first_step_and_is_saved(tmp_path):
    with new_script():
        model = gpt2()
        args = arguments(tmp_path, max_steps=1)
        trainer = trainer_for(3, model, args, optimizers=(Projecting(model.parameters()), None))
        with pytest.warns(ZeroshardWarning, match="Checkpoints will be pickles.*projector.* is a range"):
            trainer.train()
        trainer._save_checkpoint(model, None)
        dist.barrier()
        assert (tmp_path / "checkpoint-1" / "optimizer.pt").exists()


def quantised_by_torchao():
    from torchao.quantization import Int8WeightOnlyConfig

    return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))}


def quantised_by_bitsandbytes():
    return {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}


@pytest.mark.skipif(not all(map(find_spec, ("torchao", "bitsandbytes"))), reason="needs torchao and bitsandbytes")
@pytest.mark.parametrize("quantised", [quantised_by_torchao, quantised_by_bitsandbytes])
def test_adapters_on_an_8_bit_base_are_checkpointed_and_resume(tmp_path, quantised):
    sizes = {"vocab_size": 29, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    if dist.get_rank() == 0:
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
        llama.save_pretrained(tmp_path / "base")
    dist.barrier()

    def trained(checkpoint):
        with new_script():
            base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **quantised())
            model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
            args = arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1)
            Trainer(model, args, train_dataset=texts(20), zero=Config(stage=3)).train(checkpoint)
            return [param.detach().clone() for param in model.parameters() if param.requires_grad]

    assert_same(trained(None), trained(str(tmp_path / "checkpoint-1")))


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.long
def test_merging_adapters_on_one_rank_is_named():
    model, _ = zeroshard.prepare(lora(), stage=3)
    with pytest.raises(ZeroshardError, match=r"merge_and_unload\(\).*call them on every rank"):
        model.merge_and_unload() if dist.get_rank() == 0 else dist.barrier()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.long
@pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "maybe_distribute_model"), reason="it is refused")
def test_autotp_size_trains_evaluates_saves_and_resumes_as_one_process_would(stage, tmp_path):
    """Two ranks that share each batch of four, against two that take half each."""

    def llama():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, **sizes))

    def trainer(model, **changes):
        sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
        args = arguments(tmp_path / "run", TrainingArguments, deepspeed=config, **sizes, **changes)
        return Trainer(model, args, train_dataset=texts(32), eval_dataset=texts(7, seed=2))

    config = {"zero_optimization": {"stage": stage}, "tensor_parallel": {"autotp_size": 2}}
    config["gradient_clipping"] = "auto"
    with new_script():
        plain = trainer_for(None, llama(), arguments(tmp_path / "plain"), train_dataset=texts(32))
        plain.train()
        expected = plain.predict(texts(7, seed=2)).predictions
    for resume in (None, str(tmp_path / "run" / "checkpoint-2")):
        with new_script():
            with zeroshard.sharded_init() if stage == 3 else contextlib.nullcontext():
                model = llama()
            ours = trainer(model, save_strategy="steps", save_steps=2)
            ours.train(resume_from_checkpoint=resume)
            assert ours.predict(texts(7, seed=2)).predictions == pytest.approx(expected, abs=1e-4)
            ours.save_model(tmp_path / "out")
        saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(saved.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=0)


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=30, num_hidden_layers=1, num_local_experts=4, **sizes)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("split", ["by the key", "with an adapter", "as it loads"])
@pytest.mark.long
@pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "_expand_parallel_plan"), reason="it is refused")
def test_divided_experts_train_evaluate_save_and_resume_as_under_ddp(split, tmp_path):
    def adapted(model):
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        torch.manual_seed(0)
        return peft.get_peft_model(model, adapter) if split == "with an adapter" else model

    with new_script():
        mixtral().save_pretrained(tmp_path / "in")
        plain = trainer_for(None, adapted(mixtral()), arguments(tmp_path / "plain"), train_dataset=texts(32))
        plain.train()
        expected = plain.predict(texts(7, seed=2)).predictions
        plain.save_model(tmp_path / "expected")

    settings = {"save_strategy": "steps", "save_steps": 2}
    if split == "as it loads":  # then both ranks compute each batch
        settings |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    else:
        experts = {"enabled": True, "autoep_size": 2}
        settings["deepspeed"] = {
            "zero_optimization": {"stage": 3},
            "expert_parallel": experts,
            "gradient_clipping": 0.5,
        }
    for resume in (None, str(tmp_path / "run" / "checkpoint-2")):
        with new_script():
            if split == "as it loads":
                ways = transformers.distributed.DistributedConfig(tp_size=2, ep_size=2, tp_plan={})
                model = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "in", distributed_config=ways)
            else:
                with zeroshard.sharded_init():
                    model = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "in")
            args = arguments(tmp_path / "run", TrainingArguments, **settings)
            ours = Trainer(adapted(model), args, train_dataset=texts(32))
            ours.train(resume_from_checkpoint=resume)
            assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) == 2
            assert ours.predict(texts(7, seed=2)).predictions == pytest.approx(expected, abs=1e-4)
            ours.save_model(tmp_path / "out")
        [file] = (tmp_path / "expected").glob("*.safetensors")
        assert_same(load_file(tmp_path / "out" / file.name), load_file(file))
