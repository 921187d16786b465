"""`make gpu`: `zeroshard check`, the demo, the GPU tests and the benchmark against FSDP2, within a time limit.

It runs from the source tree, and installs nothing. Each step writes its log to the results' folder as it goes, and a
step that fails or runs out of time does not stop the later ones. The status is 1 unless all of them passed.
"""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
# The most that each step may take, as a share of the whole. The benchmark gets all that the others have left.
CHECK, DEMO, SHARING, TESTS, KERNELS = 0.3, 0.1, 0.1, 0.3, 0.15
SYSTEMS = ("fsdp2", "zeroshard-2", "fsdp2-reshard", "zeroshard-3")
SECONDS_TO_STOP = 5


class Steps:
    """Runs commands one after another, and keeps summary.md up to date."""

    def __init__(self, folder: Path, seconds: float, machine: str) -> None:
        self._folder = folder
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._lines = [machine, "", "| step | outcome | seconds | log |", "| --- | --- | --- | --- |"]

    def run(self, title: str, log: str, share: float, arguments: list[str], **variables: str) -> bool:
        """Run Python with these arguments and environment variables. Returns whether it passed."""
        print(f"{title}: see {self._folder / log}", flush=True)
        started = time.monotonic()
        limit = min(share * self._seconds, self._deadline - started)
        self._write(f"| {title} | running | | {log} |")
        outcome = _run(arguments, variables, self._folder / log, limit)
        self._lines.append(f"| {title} | {outcome} | {time.monotonic() - started:.0f} | {log} |")
        self._write()
        print(f"{title}: {outcome}", flush=True)
        return outcome == "passed"

    def _write(self, *more: str) -> None:
        (self._folder / "summary.md").write_text("\n".join([*self._lines, *more, ""]))


def _run(arguments: list[str], variables: dict[str, str], log: Path, seconds: float) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End a step and its ranks. Ctrl-C comes first, at which pytest reports on the tests that it has run."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_STOP)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_all(steps: Steps, gpus: int, tiny: bool, folder: Path) -> bool:
    check = ["-m", "zeroshard", "check", "--ranks", str(gpus)]
    passed = [steps.run("zeroshard check", "check.log", CHECK, check)]
    demo = ["-m", "zeroshard", "demo", "--ranks", str(min(gpus, 8)), "--steps", "10" if tiny else "100"]
    passed.append(steps.run("the demo", "demo.log", DEMO, demo))

    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    tests = [*pytest, "tests/gpu/test_gpu.py"]
    jobs = "nccl"
    if gpus == 1:
        reach = [*tests, "-k", "reach_each_other"]
        shared = steps.run(
            "two NCCL ranks on one GPU", "sharing.log", SHARING, reach, ZEROSHARD_TEST_JOBS="nccl-shared"
        )
        jobs = "nccl-shared nccl" if shared else "gloo nccl"
    variables = {"ZEROSHARD_TEST_JOBS": jobs, "ZEROSHARD_TEST_GPUS": str(gpus)}
    passed.append(steps.run(f"the tests, on {jobs.replace(' ', ' and ')}", "tests.log", TESTS, tests, **variables))
    if torch.cuda.is_available():
        passed.append(
            steps.run("the kernels' tests", "kernel-tests.log", KERNELS, [*pytest, "tests/gpu/test_kernels.py"])
        )
        passed.append(steps.run("the kernels' bandwidth", "kernels.log", KERNELS / 2, ["-m", "benchmarks.kernels"]))

    benchmark = ["-m", "benchmarks", "card", "card-offload", "--ranks", str(gpus), "--rounds", "1", "--steps", "3"]
    benchmark += ["--out", str(folder), "--systems", *SYSTEMS]
    if tiny:
        benchmark.append("--tiny")
    passed.append(steps.run("the benchmark", "benchmark.log", 1.0, benchmark))
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("build/gpu"), help="the results' folder (default: %(default)s)"
    )
    parser.add_argument("--seconds", type=float, default=600, help="for all the steps (default: %(default)s)")
    parser.add_argument("--gpus", type=int, help="how many to use (default: all)")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to check that everything runs")
    options = parser.parse_args()

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        parser.error(f"torch {torch.__version__} finds no GPU. `make gpu-sim` rehearses this on a simulated one")
    present = torch.accelerator.device_count()
    gpus = present if options.gpus is None else options.gpus
    if not 0 < gpus <= present:
        parser.error(f"--gpus must be from 1 to this machine's {present}")
    folder = options.out.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {folder}: {error.strerror}")
    for earlier in ("sharing.log", "results.json", "results.md", "results.png"):  # this run may not get to write them
        (folder / earlier).unlink(missing_ok=True)

    name = torch.get_device_module(accelerator).get_device_name()
    machine = f"{gpus} x {name}; torch {torch.__version__}, Python {platform.python_version()}."
    passed = run_all(Steps(folder, options.seconds, machine), gpus, options.tiny, folder)
    print(f"\n{(folder / 'summary.md').read_text()}")
    return int(not passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
