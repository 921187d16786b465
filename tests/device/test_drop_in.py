"""A script for DeepSpeed under `--drop-in`, on the device that DeepSpeed's accelerator names."""

from support.launching import launch

SCRIPT = """
import copy, deepspeed, torch
from torch import nn

torch.manual_seed(0)
plain = nn.Sequential(nn.Linear(5, 17), nn.Tanh(), nn.Linear(17, 2))
batches = torch.randn(3, 2, 4, 5)  # by step and rank
config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.5, "zero_optimization": {"stage": 3}}
model = copy.deepcopy(plain)
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
optimizer = torch.optim.SGD(plain.parameters(), 0.1)
for batch in batches:
    engine.backward(engine(batch[engine.global_rank].to(engine.device)).square().sum())
    engine.step()
    (plain(batch).square().sum() / 2).backward()
    nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), check_device=False)

import simdevice

assert not simdevice.races()
print(f"rank {engine.global_rank} has trained on {model[0].weight.device}.")
"""


def test_deepspeeds_engine_trains_on_each_ranks_device_as_plain_pytorch_does(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = launch("--drop-in", "script.py", folder=tmp_path)
    assert all(f"rank {rank} has trained on sim:{rank}." in printed for rank in range(2)), printed
