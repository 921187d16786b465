"""Runs one plan on forked ranks, strikes it, and judges how it ends."""

import contextlib
import datetime
import faulthandler
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.paths import PATH, SIMULATED

from soak import program
from soak.plans import TIMEOUT
from zeroshard.checkpoint.exporting import export_checkpoint
from zeroshard.comm.control import tree

FORK = multiprocessing.get_context("fork")
HANG = 60  # seconds, after the fault or the pause
STALL = 2 * TIMEOUT  # seconds from the last rank's last line to the last exit
BLAME = re.compile(r"rank (\d+) (?:has died|is unreachable|was interrupted|failed|stopped halfway|did not call)")


class Verdict(Exception):
    """The kind of failure, and its details."""


def run(plan):
    """What became of the job, in a word or two. Raises Verdict if that is wrong."""
    with tempfile.TemporaryDirectory(prefix="zeroshard-soak-") as folder:
        job = Job(plan, Path(folder))
        try:
            job.strike()
            job.wait()
            return job.judge()
        except Verdict as verdict:
            raise Verdict(verdict.args[0], f"{verdict.args[1]}\n{plan}\n{job.logs()}") from None
        finally:
            job.kill()


def _rank(plan, rank, folder, progress, saves):
    os.setpgid(0, 0)
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGRTMIN, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(plan.ranks))
    tree._FAN_OUT = 2 if PATH.across_hosts else tree._FAN_OUT
    if SIMULATED:
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    store = dist.FileStore(str(folder / "store"), -1)
    dist.init_process_group(PATH.backend, store=store, rank=rank, world_size=plan.ranks)
    dist.barrier()  # what strikes a job that torch is still starting is not ours to name
    torch.ones(1, device=PATH.device).item()
    store.add("started", 1)
    while store.add("started", 0) < plan.ranks:
        time.sleep(0.005)
    store.set_timeout(datetime.timedelta(seconds=HANG / 2))  # under NCCL alone, all that shows a death before prepare
    outcome = {}
    try:
        outcome["steps"], outcome["weights"] = program.Rank(plan, rank, folder, progress, saves).run()
    except SystemExit:
        raise
    except BaseException as error:
        outcome["error"] = "".join(traceback.format_exception_only(error))
        raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        (folder / f"{rank}.json").write_text(json.dumps(outcome | {"at": time.monotonic()}))


class Job:
    def __init__(self, plan, folder):
        self.plan, self.folder = plan, folder
        self.progress, self.saves = FORK.RawArray("i", plan.ranks), FORK.RawArray("i", plan.ranks)
        self.ranks = [
            FORK.Process(target=_rank, args=(plan, rank, folder, self.progress, self.saves))
            for rank in range(plan.ranks)
        ]
        sys.stdout.flush()
        for process in self.ranks:
            process.start()
        self.resumed_at = 0.0

    def send(self, rank, number):
        if self.ranks[rank].is_alive():
            os.kill(self.ranks[rank].pid, number)

    def strike(self):
        plan, rng = self.plan, random.Random(self.plan.seed)
        step = program.TRAINING + int(plan.moment * plan.steps)
        target = {"prepare": program.PREPARING, "train": step, "end": program.TRAINING + plan.steps}[plan.phase]
        deadline = time.monotonic() + 2 * HANG
        while min(self.progress) < target and time.monotonic() < deadline and all(p.is_alive() for p in self.ranks):
            time.sleep(0.002)
        time.sleep(rng.expovariate(8 if plan.phase == "prepare" else 40))
        everyone = rng.sample(range(plan.ranks), plan.ranks)
        if plan.pause is not None:
            paused = everyone if plan.pause == "all" else [plan.victim]
            self.to_each(paused, signal.SIGSTOP, rng)
            time.sleep(1.3 * TIMEOUT if plan.pause == "all" else rng.uniform(0, TIMEOUT / 3))
            self.to_each(paused[::-1], signal.SIGCONT, rng)
            self.resumed_at = time.monotonic()
        elif plan.fault in ("ctrl-c", "handler"):
            self.to_each(everyone, signal.SIGINT if plan.fault == "ctrl-c" else signal.SIGTERM, rng, gap=0.002)
        elif plan.fault is not None:
            numbers = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "exception": signal.SIGUSR1}
            self.send(plan.victim, numbers.get(plan.fault, signal.SIGTERM))

    def to_each(self, ranks, number, rng, gap=0.1):
        for rank in ranks:
            self.send(rank, number)
            time.sleep(rng.uniform(0, gap))

    def wait(self):
        deadline = time.monotonic() + HANG
        for rank, process in enumerate(self.ranks):
            if (self.plan.fault, self.plan.victim) != ("stop", rank):
                while process.is_alive() and time.monotonic() < deadline:
                    time.sleep(0.02)
                if process.is_alive():
                    for each in range(self.plan.ranks):
                        self.send(each, signal.SIGRTMIN)
                    time.sleep(1)
                    raise Verdict("hung", f"rank {rank} never ended")
        self.ended_at = time.monotonic()

    def judge(self):
        plan = self.plan
        outcomes = [self.outcome(rank) for rank in range(plan.ranks)]
        errors = {rank: outcome["error"] for rank, outcome in enumerate(outcomes) if "error" in outcome}
        known = program.trajectory(plan)
        self.judge_checkpoint(known)
        for outcome in outcomes:
            if outcome.get("weights") and not torch.allclose(torch.tensor(outcome["weights"]), known[-1], atol=1e-4):
                raise Verdict("wrong weights", "at the end")
        if plan.fault in (None, "stop signal"):
            return self.judge_healthy(outcomes, errors)
        if plan.fault in ("ctrl-c", "handler"):
            for error in errors.values():
                if "ZeroshardError" not in error and "KeyboardInterrupt" not in error:
                    raise Verdict("unclear", error)
            return "clear error" if errors else "saved"
        ending = "named" if errors else "finished first"
        for rank, process in enumerate(self.ranks):
            error = errors.get(rank)
            if rank == plan.victim or (error is None and outcomes[rank].get("weights")):
                continue
            if error is None and process.exitcode != 1:
                raise Verdict("unclear", f"rank {rank} ended with status {process.exitcode}")
            if plan.fault == "stop" and "store has not answered" in (error or ""):  # the victim has its file locked
                ending = "store named"
                continue
            # A rank that gets the backend's error, or is ended within NCCL's set-up, has printed the cause.
            blamed = BLAME.findall(error or "") or BLAME.findall((self.folder / f"{rank}.log").read_text())
            if blamed[:1] != [str(plan.victim)]:
                raise Verdict("wrong rank" if blamed else "unclear", f"rank {rank}: {error}")
        return ending

    def judge_healthy(self, outcomes, errors):
        statuses = [process.exitcode for process in self.ranks]
        if errors or any(statuses) or BLAME.search(self.logs()):
            raise Verdict("killed", f"{statuses} {errors}")
        if len({outcome["steps"] for outcome in outcomes}) > 1:
            raise Verdict("out of step", str([outcome["steps"] for outcome in outcomes]))
        seconds = self.ended_at - max(self.resumed_at, *(outcome["at"] for outcome in outcomes))
        if seconds > STALL:
            raise Verdict("stalled", f"its exit took {seconds:.1f} seconds")
        return "saved" if self.plan.fault else "finished"

    def judge_checkpoint(self, known):
        """Once any rank has come out of a save, the folder must hold the weights of some moment of the run."""
        if not any(self.saves):
            return
        try:
            export_checkpoint(self.folder / "checkpoint", self.folder / "weights.safetensors")
        except RuntimeError as error:
            raise Verdict("lost checkpoint", str(error)) from error
        saved = program.flat(load_file(self.folder / "weights.safetensors"))
        if not any(torch.allclose(saved, weights, atol=1e-4) for weights in known):
            raise Verdict("lost checkpoint", "its weights are of no moment of the run")

    def outcome(self, rank):
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.folder / f"{rank}.json").read_text())
        return {}

    def logs(self):
        return "".join(f"--- rank {log.stem}\n{log.read_text()}" for log in sorted(self.folder.glob("*.log")))

    def kill(self):
        for process in self.ranks:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # with the children that it has forked
            process.kill()
            process.join()
