"""A model built shard by shard has the weights of one built whole, and is never whole."""

import copy
import gc
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from support.memory import PeakMemory
from support.models import LanguageModel, adamw, train
from support.oracle import matches_oracle
from support.paths import DEVICE
from torch import nn

import zeroshard
from zeroshard import kernels


class Assorted(nn.Module):
    """Large enough that its first layers are sharded before its last are made."""

    def __init__(self):
        super().__init__()
        values = torch.empty(600, 600)
        self.early = nn.Parameter(values)
        self.embed = nn.Embedding(2000, 600, padding_idx=0)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for layer in [nn.Linear(600, 700)] * 4)
        self.normed = nn.utils.parametrizations.weight_norm(self.layers[0])
        self.rest = nn.Sequential(
            nn.LSTM(3, 5), nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        )
        self.head = nn.Linear(600, 2000, bias=False)
        self.head.weight = self.embed.weight
        values.normal_()
        nn.init.orthogonal_(self.layers[1].weight)
        nn.init.trunc_normal_(self.layers[2].weight, std=0.1)
        self.layers[2].weight.data[:7].mul_(3)
        self.layers[2].weight.data.mul_(torch.rand(600) > 0.1)
        self.layers[3].double()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_first_ranks_seed_gives_the_weights_that_it_gives_unsharded(on_disk, tmp_path):
    torch.manual_seed(0)
    expected, after = Assorted().state_dict(), torch.rand(1)
    torch.manual_seed(dist.get_rank())
    with zeroshard.sharded_init(**{"offload_params": "disk", "offload_dir": tmp_path} if on_disk else {}):
        model = Assorted()
    assert torch.equal(torch.rand(1), after) == (dist.get_rank() == 0)
    zeroshard.prepare(model)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0, check_device=False)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {DEVICE}
    assert model.head.weight is model.embed.weight
    assert bool(zeroshard.memory_report(model).bytes["parameters"]["disk"]) == on_disk


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("context", [zeroshard.sharded_init, lambda: torch.device("meta")], ids=["sharded", "meta"])
def test_it_trains_as_a_model_built_whole(stage, context):
    def loop(run):
        with context() if run.sharded else torch.device("cpu"):
            model = LanguageModel()
        optimizer = adamw(model.parameters())
        if run.sharded:
            run.models.append(zeroshard.prepare(model, optimizer, stage=stage)[0])
        else:
            run.prepare(model)
        return train(run, model, optimizer)

    matches_oracle(loop)


@pytest.mark.ranks(2)
def test_a_meta_parameter_that_nothing_initialises_is_refused():
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.inner = nn.ParameterDict({"gain": torch.ones(2)})
    with pytest.raises(zeroshard.ZeroshardError, match=r"inner\.gain is on the meta device.*sharded_init"):
        zeroshard.prepare(model)
    assert model.weight.is_meta


@pytest.mark.ranks(2, fresh=True, seconds=120)
def test_from_pretrained_streams(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=99, hidden_size=512, intermediate_size=1024, num_hidden_layers=12, num_attention_heads=4
    )
    tokens, whole = torch.arange(5)[None], LlamaForCausalLM(config)
    expected, nbytes = whole(tokens).logits.detach(), 4 * whole.num_parameters()
    whole.save_pretrained(tmp_path / "model")
    dist.barrier()
    del whole
    gc.collect()
    kernels.load()
    memory = PeakMemory()
    with zeroshard.sharded_init(offload_params="disk", offload_dir=tmp_path):
        model = LlamaForCausalLM.from_pretrained(tmp_path / "model")
    zeroshard.prepare(model)
    assert memory.growth() < nbytes / 2, memory.growth()
    torch.testing.assert_close(model(tokens.to(DEVICE)).logits.cpu(), expected)


@pytest.mark.ranks(2)
@pytest.mark.skipif(version("transformers").startswith("4."), reason="it never sets `inv_freq` again, which is refused")
def test_a_transformers_model_on_the_meta_device_gets_its_own_initialisation():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=99, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    zeroshard.prepare(model, stage=3)
    assert float(model.lm_head.weight.detach().std()) == pytest.approx(config.initializer_range, rel=0.1)
    torch.testing.assert_close(
        model.model.rotary_emb.inv_freq.cpu(), LlamaForCausalLM(config).model.rotary_emb.inv_freq
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["tied", "replaced", "deleted"])
def test_a_dropped_parameter_that_one_rank_keeps_alive_changes_no_weight(how):
    def build(kept):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        kept += [model[1].weight] * dist.get_rank()
        if how == "deleted":
            del model[1].weight
        else:
            model[1].weight = model[0].weight if how == "tied" else nn.Parameter(torch.randn(4, 4))
        return model.extend(nn.Linear(4, 4) for _ in range(4))

    expected, kept = build([]).state_dict(), []
    with zeroshard.sharded_init():
        model = build(kept)
    zeroshard.prepare(model)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0, check_device=False)


class WithTable(nn.Linear):
    def __init__(self, dtype, rows_set):
        self.rows_set = 0
        super().__init__(4, 4)
        self.register_buffer("table", torch.zeros(2, 500, dtype=dtype))
        self.rows_set = rows_set

    def reset_parameters(self):
        super().reset_parameters()
        if self.rows_set:
            self.table[: self.rows_set] = torch.randint(128, (self.rows_set, 500))


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize(("dtype", "rows_set"), [(torch.bool, 0), (torch.int64, 1), (torch.complex64, 0)])
def test_on_the_meta_device_a_buffer_of_any_dtype_that_is_not_set_is_refused(dtype, rows_set):
    with torch.device("meta"):
        model = WithTable(dtype, rows_set)
    with pytest.raises(zeroshard.ZeroshardError, match="table is on the meta device, and nothing gives it a value"):
        zeroshard.prepare(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_on_the_meta_device_integers_may_take_any_value(dtype):
    plain = WithTable(dtype, 2).to(DEVICE)
    with torch.device("meta"):
        model = WithTable(dtype, 2)
    torch.manual_seed(1)
    plain.reset_parameters()
    torch.manual_seed(1)
    zeroshard.prepare(model)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
