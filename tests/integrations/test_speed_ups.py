"""The frameworks' own switches for fp8, for compiling and for expert parallelism."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import AORecipeKwargs, TorchDynamoPlugin
from support.compiling import Graphs
from support.frameworks import assert_same, new_script
from support.models import sgd
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import zeroshard
from zeroshard import Config, ZeroshardError
from zeroshard.integrations import deepspeed
from zeroshard.integrations.accelerate import Accelerator
from zeroshard.integrations.transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.ranks(2, seconds=170)
BLOCKS = 3


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": BLOCKS}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))


def rows(count=16):
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def trained(accelerator, model, steps=4):
    prepared, optimizer, loader = accelerator.prepare(
        model, sgd(model.parameters()), torch.utils.data.DataLoader(rows(4 * steps), 2)
    )
    for batch in loader:
        accelerator.backward(prepared(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return dict(accelerator.get_state_dict(prepared))


def arguments(folder, cls=TrainingArguments, **changes):
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
    return cls(str(folder), save_strategy="no", disable_tqdm=True, use_cpu=True, **settings | changes)


def fp8_layers(model):
    return [name for name, module in model.named_modules() if type(module).__name__ == "Float8Linear"]


def emulated(**changes):
    return pytest.importorskip("torchao.float8").Float8LinearConfig(emulate=True, **changes)


def test_accelerates_fp8_converts_the_layers_that_it_would_and_trains_as_ddp():
    class Network(nn.Sequential):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
            self.bfloat16().float()  # so that the 16-bit copies are exact

        def forward(self, input_ids, labels):
            return SimpleNamespace(loss=super().forward(input_ids.view(1, 16) / 8).float().square().mean())

    models = Network(), Network()
    with new_script():
        theirs = accelerate.Accelerator(
            cpu=True, mixed_precision="fp8", kwargs_handlers=[AORecipeKwargs(config=emulated())]
        )
        expected = trained(theirs, models[0], steps=1)
    with new_script():
        recipe = AORecipeKwargs(config=emulated(enable_fsdp_float8_all_gather=True))  # as by default
        ours = Accelerator(zero=Config(stage=3), mixed_precision="fp8", kwargs_handlers=[recipe])
        found = trained(ours, models[1], steps=1)
        assert (ours.mixed_precision, ours.zero.precision) == ("fp8", "bf16")
    assert fp8_layers(models[0]) == fp8_layers(models[1]) == ["1", "2"]
    for name, start in Network().state_dict().items():
        assert (found[name] - expected[name]).norm() < 0.01 * (expected[name] - start).norm(), name


@pytest.mark.parametrize("source", ["a file", "the environment"])
def test_trainer_takes_fp8_from(source, tmp_path):
    path = tmp_path / f"{dist.get_rank()}.yaml"
    path.write_text("distributed_type: FSDP\nmixed_precision: fp8\nfp8_config:\n  backend: AO\n")
    variables = {"ACCELERATE_MIXED_PRECISION": "fp8"} if source == "the environment" else {}
    recipe = functools.partial(AORecipeKwargs, config=emulated())  # the CPU has no fp8 products
    with new_script(), mock.patch.dict(os.environ, variables), mock.patch("accelerate.utils.AORecipeKwargs", recipe):
        zero = path if source == "a file" else Config(stage=3)
        trainer = Trainer(llama(), arguments(tmp_path, max_steps=1), train_dataset=rows(), zero=zero)
        assert 3 < trainer.train().training_loss < 4
        assert len(fp8_layers(trainer.model)) == 7 * BLOCKS - 1
    with pytest.raises(ZeroshardError, match="no layer of the model computes in fp8"):
        zeroshard.prepare(nn.Linear(2, 2), config=path)


@pytest.mark.parametrize(("backend", "name"), [("TE", "Transformer Engine"), ("MSAMP", "MS-AMP")])
def test_other_back_ends_for_fp8_are_refused(backend, name):
    with new_script(), mock.patch.dict(os.environ, ACCELERATE_FP8_BACKEND=backend):  # noqa: SIM117
        with pytest.raises(ZeroshardError, match=f"fp8 with {name} is not supported"):
            Accelerator(mixed_precision="fp8")


@pytest.mark.long
@pytest.mark.skipif(not hasattr(TorchDynamoPlugin, "use_regional_compilation"), reason="this Accelerate is too old")
@pytest.mark.parametrize("switch", ["accelerate", "regional", "trainer", "engine"])
def test_a_switch_for_compiling_gives_one_graph_for_all_blocks_and_their_replays(switch, tmp_path):
    graphs = Graphs()
    zero = Config(stage=3, units=[LlamaDecoderLayer], recompute=True)

    def weights(compiles):
        model = llama()
        if switch == "trainer":
            args = arguments(tmp_path, torch_compile=compiles)
            cls = functools.partial(Trainer, zero=zero) if compiles else transformers.Trainer
            cls(model, args, train_dataset=rows()).train()
        elif switch == "engine" and compiles:
            config = {"zero_optimization": {"stage": 3}, "gradient_clipping": 0, "zeroshard": {"recompute": True}}
            with mock.patch("zeroshard.engine.setup.plan.message_bytes", lambda _: 1 << 14):
                engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model.parameters()), config=config)
            engine.compile(backend=graphs)
            for batch in list(torch.utils.data.DataLoader(rows(), 2))[dist.get_rank() :: 2]:
                engine.backward(engine(**batch).loss)
                engine.step()
        elif compiles:
            plugin = TorchDynamoPlugin(backend="aot_eager", use_regional_compilation=switch == "regional")
            trained(Accelerator(zero=zero, dynamo_plugin=plugin), model)
        else:
            trained(accelerate.Accelerator(cpu=True), model)
        return dict(model.state_dict())

    with new_script():
        expected = weights(compiles=False)
    torch._dynamo.reset()
    with new_script(), mock.patch.object(TorchDynamoPlugin, "to_kwargs", lambda _: {"backend": graphs}):
        assert_same(weights(compiles=True), expected)
    assert graphs.runs_of_those_with("silu") == [4 * BLOCKS * 2]


@pytest.mark.long
@pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "_expand_parallel_plan"), reason="it is refused")
def test_accelerate_divides_experts_by_the_key(tmp_path):
    def mixtral():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, **sizes))

    with new_script():
        expected = trained(accelerate.Accelerator(cpu=True), mixtral())
    with new_script():
        experts = {"enabled": True, "autoep_size": 2}
        config = {"zero_optimization": {"stage": 3}, "expert_parallel": experts, "gradient_clipping": 0}
        ours = Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
        found = trained(ours, model := mixtral())
        assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) == 4
        assert_same(found, expected if ours.is_main_process else {})
        ours.save_state(tmp_path)
        ours.load_state(tmp_path)
