"""Runs `zeroshard check` with a fault planted in its ranks. Run as a module, this is such a rank."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from support.paths import TESTS

COMMAND = """
import sys
from zeroshard.check import rank
from zeroshard.cli.main import main
rank.__name__ = "support.checking"
sys.exit(main(["check", "--ranks", "2", *sys.argv[1:]]))
"""


def check(*arguments, fault="", parts=(), seconds=None):
    """Returns the finished process. With `parts`, only those run, and the others show as not run."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PLANTED": json.dumps([fault, parts, seconds])}
    command = [sys.executable, "-c", COMMAND, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=170)


def outcomes(done):
    results = json.loads(done.stdout)["results"]
    return {title: (each["outcome"], each["detail"]) for title, each in results.items() if each["outcome"] != "not run"}


def wrong_divisor():
    """The ranks' gradients are summed, and not averaged."""
    from zeroshard.engine import reducer

    plain = reducer.Sum
    reducer.Sum = lambda *args: plain(*args[:4], 2 * args[4], *args[5:])


def stale_shard():
    """From the fifth step on, the last rank's part of one bucket keeps its old values."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    from zeroshard.engine.param import state_of

    kept = {}

    def shard_of(optimizer):
        p = state_of(optimizer.param_groups[0]["params"][-1])
        return None if p is None else p.bucket.master.stored()

    def before(optimizer, *_):
        if (shard := shard_of(optimizer)) is not None:
            kept.setdefault(optimizer, []).append(shard.clone())

    def after(optimizer, *_):
        if len(kept.get(optimizer, ())) >= 5 and os.environ["RANK"] == "1":
            shard_of(optimizer).copy_(kept[optimizer][-1])

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def missed_wait():
    """Forward uses a bucket whose all-gather may not have ended."""
    from zeroshard.engine.bucket import Bucket

    Bucket._wait_for = lambda self, work: None


def error_on_one_rank():
    import zeroshard

    def refuse(*args, **kwargs):
        raise OSError("the disk is on fire")

    if os.environ["RANK"] == "1":
        zeroshard.save = refuse


def hang_on_one_rank():
    import zeroshard

    if os.environ["RANK"] == "1":
        zeroshard.save = lambda *args: time.sleep(1000)


if __name__ == "__main__":
    from zeroshard.check import rank
    from zeroshard.check.parts import PARTS

    fault, titles, seconds = json.loads(os.environ["PLANTED"])
    if fault:
        globals()[fault]()
    parts = [part._replace(seconds=seconds or part.seconds) for part in PARTS if part.title in titles or not titles]
    rank.main(Path(sys.argv[1]), Path(sys.argv[2]), parts)
