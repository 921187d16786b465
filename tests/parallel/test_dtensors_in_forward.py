"""What forward does with a tensor-parallel weight has the effect that it has without zeroshard."""

import pytest
import torch
from support.meshes import mesh_of
from support.paths import DEVICE
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import zeroshard

pytestmark = [pytest.mark.ranks(4), pytest.mark.filterwarnings("ignore:.* gathers the whole of")]


@torch.no_grad()
def in_place(layer):
    layer.weight.mul_(0.999)


@torch.no_grad()
def by_copy(layer):
    layer.weight.copy_(layer.weight * 0.999)


def through_data(layer):
    layer.weight.data.mul_(0.999)


def through_a_local_row(layer):
    layer.weight.to_local()[0].data.zero_()


def by_an_attribute(layer):
    layer.weight.calls = getattr(layer.weight, "calls", 0) + 1
    layer.bias.data.add_(layer.weight.calls / 100)


def through_what_is_kept(layer):
    layer.kept = vars(layer).get("kept") or [layer.weight.detach().t()]
    layer.kept[0].mul_(0.999)


def from_its_fp32_values(layer):
    layer.weight.data.copy_(layer.weight.float().detach() * 0.999)


EDITS = [
    in_place,
    by_copy,
    through_data,
    through_a_local_row,
    by_an_attribute,
    through_what_is_kept,
    from_its_fp32_values,
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3, "precision": "bf16"}], ids=str)
def test_an_edit_in_a_later_pass_reaches_the_weight(edit, options):
    class Editing(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls > 2:
                edit(self)
            return super().forward(x)

    mesh, states = mesh_of(dp=2, tp=2), []
    for is_prepared in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(Editing(4, 4), Editing(4, 4)).to(DEVICE)
        parallelize_module(model, mesh["tp"], {name: ColwiseParallel(output_layouts=Replicate()) for name in "01"})
        if is_prepared:
            zeroshard.prepare(model, process_group=mesh["dp"], units=[nn.Linear], **options)
        for _ in range(4):
            model(torch.ones(2, 4, device=DEVICE))
        states.append({name: value.full_tensor() for name, value in model.state_dict().items()})
    torch.testing.assert_close(states[1], states[0], rtol=1e-6, atol=1e-7)
