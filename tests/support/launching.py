"""Runs a script as a user would: with `zeroshard launch`, on new processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "integrations" / "scripts"


def stage_3(folder, **more):
    """The path of a DeepSpeed file."""
    path = Path(folder, "zero3.json")
    path.write_text(json.dumps({"zero_optimization": {"stage": 3}, "gradient_clipping": "auto"} | more))
    return path


def launch(*arguments, folder, ranks=2, seconds=150, check=True):
    """Returns all that the job printed."""
    return zeroshard_command("launch", "--ranks", ranks, *arguments, folder=folder, seconds=seconds, check=check)


def zeroshard_command(*arguments, folder, seconds=150, check=True, **variables):
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "zeroshard", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"} | variables
    job = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        printed = job.communicate(timeout=seconds)[0].decode()
    except subprocess.TimeoutExpired:
        job.kill()  # the ranks die with it
        raise AssertionError(f"no end within {seconds} s:\n{job.communicate()[0].decode()[-4000:]}") from None
    assert not (check and job.returncode), printed[-6000:]
    return printed
