"""Each case under `zeroshard run`, beside its oracle. `make test-unchanged` installs DeepSpeed for that."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from unchanged import host  # noqa: F401 (it fills CASES)
from unchanged.jobs import CASES, launchers_config

TESTS = Path(__file__).parent.parent
# DeepSpeed lies in a folder of its own, so that only the oracle finds it.
DEEPSPEED = Path(sys.prefix, "deepspeed")
pytestmark = pytest.mark.timeout(1200)


class Runs:
    """Runs all the selected cases of one side and stage, when the first is asked for."""

    def __init__(self, out, selected):
        self.out, self.selected, self.done = out, selected, set()

    def folder(self, name, stage, side):
        oracle = CASES[name].oracle
        stage = 0 if side == "ddp" else stage
        if (side, oracle, stage) not in self.done:
            self.done.add((side, oracle, stage))
            names = [
                each for each, at in self.selected if CASES[each].oracle == oracle and (side == "ddp" or at == stage)
            ]
            self._run(side, oracle, stage, dict.fromkeys(names))
        folder = self.out / f"{side}-{stage}" / name
        assert not (folder / "failed").exists(), (
            f"{side}: {(folder / 'failed').read_text()}\n{(folder / 'log').read_text()[-5000:]}"
        )
        return folder

    def _run(self, side, oracle, stage, names):
        command = [sys.executable, "-m", "unchanged.host", side, stage, self.out, *names]
        if side == "zeroshard":  # a DeepSpeed file asks for DeepSpeed's results, so a script for DDP gets none
            (self.out / "config.json").write_text(json.dumps(launchers_config(stage)))
            settings = ["--set", f"stage={stage}"] if oracle == "ddp" else ["--config", self.out / "config.json"]
            command = [sys.executable, "-m", "zeroshard", "run", *settings, *command]
        paths = [TESTS, *[DEEPSPEED] * (side == "deepspeed")]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
        done = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-5000:]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    items = [item for item in request.session.items if item.module is request.module]
    return Runs(tmp_path_factory.mktemp("unchanged"), [tuple(item.callspec.params.values()) for item in items])


@pytest.mark.parametrize(
    ("name", "stage"), [(name, int(stage)) for name, case in CASES.items() for stage in case.stages]
)
def test_a_script_gives_what_it_gives_without_zeroshard(runs, name, stage):
    case = CASES[name]
    if case.oracle == "deepspeed" and not DEEPSPEED.is_dir():
        pytest.skip("`make test-unchanged` installs DeepSpeed")
    if name.startswith("autotp") and not hasattr(transformers.PreTrainedModel, "maybe_distribute_model"):
        pytest.skip("this version of transformers cannot split a model, and the key is refused")
    theirs = runs.folder(name, stage, case.oracle)
    ours = runs.folder(name, stage, "zeroshard")

    assert f"stage {stage} on" in (ours / "log").read_text()
    for rank in range(case.ranks):
        results = [torch.load(folder / f"rank{rank}.pt") for folder in (ours, theirs)]
        as_tensors = [{key: torch.as_tensor(value).double() for key, value in each.items()} for each in results]
        torch.testing.assert_close(*as_tensors, rtol=case.tolerance, atol=case.tolerance)
