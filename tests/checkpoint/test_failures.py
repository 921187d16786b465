"""Whatever goes wrong in a save or a load, one whole checkpoint is left, and one whole model."""

import contextlib
import errno
import io
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import Net, Training, assert_same, names_in, on_first_rank, rank_files, refused
from support.models import mlp, sgd
from support.on_device import ones
from support.paths import DEVICE, cpu_only
from support.ranks import DIED, Job, on_ranks
from torch import nn

import zeroshard
from zeroshard.checkpoint import commit, manifest, progress
from zeroshard.checkpoint.reader import verify

FILE_CALLS = ("pwrite", "fsync", "rename", "replace", "unlink")


@contextlib.contextmanager
def before_each_file_call(action):
    def wrapped(call):
        def wrapper(*args, **kwargs):
            action(call.__name__)
            return call(*args, **kwargs)

        return wrapper

    with mock.patch.multiple(os, **{name: wrapped(getattr(os, name)) for name in FILE_CALLS}):
        yield


@contextlib.contextmanager
def full_disk_on(rank):
    """The kernel refuses to let this rank's files grow past a size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        # The job's output may be a file, too.
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def numbered(number):
    """A model whose every weight says which save it belongs to."""
    model = nn.Linear(5, 7)
    for param in model.parameters():
        nn.init.constant_(param, number)
    return zeroshard.prepare(model, stage=3, device=DEVICE)[0]


def number_in(folder):
    if not (folder / manifest.NAME).exists():
        return None
    verify(folder)
    model = numbered(-1)
    number = zeroshard.load(folder, model)
    assert all((tensor == number).all() for tensor in model.state_dict().values())
    return number


@pytest.mark.parametrize("earlier", [None, 1])
def test_at_every_moment_of_a_save_the_folder_holds_the_old_checkpoint_or_the_new(tmp_path, earlier):
    """A kill leaves the folder as it is at that moment. So copy it before each change that any rank makes."""

    def save():
        folder, count = tmp_path / "checkpoint", itertools.count()
        if earlier:
            zeroshard.save(folder, numbered(earlier), extra=earlier)

        def snapshot(_):
            while True:  # until the other rank renames nothing meanwhile
                copy, names = tmp_path / f"moment-{dist.get_rank()}-{next(count)}", sorted(os.listdir(folder))
                with contextlib.suppress(shutil.Error):
                    shutil.copytree(folder, copy)
                    if sorted(os.listdir(copy)) == names:
                        return

        model = numbered(2)
        with before_each_file_call(snapshot):
            zeroshard.save(folder, model, extra=2)

    def inspect():
        found = set()
        for moment in sorted(tmp_path.glob("moment-*")):
            found.add(number_in(moment))
            zeroshard.save(moment, numbered(3), extra=3)
            assert len(os.listdir(moment)) == 2, "the next save clears the debris"
        return found

    on_ranks(2, save)

    assert on_ranks(1, inspect) == [{earlier, 2}]


@pytest.mark.parametrize(
    ("victim", "call", "background", "left"),
    [(1, "fsync", False, 1), (1, "rename", True, 1), (0, "replace", False, 1), (0, "unlink", False, 2)],
)
def test_a_killed_rank_is_an_error_on_the_other_and_loses_no_checkpoint(tmp_path, victim, call, background, left):
    def save():
        zeroshard.save(tmp_path, numbered(1), extra=1)
        model = numbered(2)

        def die(name):
            if (dist.get_rank(), name) == (victim, call):
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)

        with before_each_file_call(die), refused(f"rank {victim} has died"):
            if saving := zeroshard.save(tmp_path, model, extra=2, background=background):
                saving.wait()

    with Job(2) as job:
        outcomes = job.outcomes(save)

    assert (outcomes[victim], outcomes[1 - victim]) == ((False, DIED), (True, None))
    assert on_ranks(2, number_in, tmp_path) == [left, left]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_on_one_rank_raises_on_all_and_keeps_the_old_checkpoint(tmp_path, rank):
    training = Training().steps(1)
    training.save(tmp_path)
    old, names = training.state(), names_in(tmp_path)
    training.steps(1)

    with full_disk_on(rank), refused(rf"Could not write .*0000{rank}\.safetensors.*File too large"):
        training.save(tmp_path)

    assert names_in(tmp_path) == names
    assert_same(training.steps(1).load(tmp_path).state(), old)


@pytest.mark.ranks(2)
def test_a_failure_to_write_the_manifest_keeps_the_old_checkpoint(tmp_path):
    zeroshard.save(tmp_path, numbered(1), extra=1)
    names = names_in(tmp_path)

    full = mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, refused(r"zeroshard\.json: No space left"):
        zeroshard.save(tmp_path, numbered(2), extra=2)

    assert (names_in(tmp_path), number_in(tmp_path)) == (names, 1)


@pytest.mark.ranks(2)
def test_the_users_other_files_stay(tmp_path):
    theirs = ["manifest.json", "model.safetensors", "notes.partial", "zeroshard-best.safetensors"]
    on_first_rank(lambda: [(tmp_path / name).write_text(name) for name in theirs])

    for number in (1, 2):
        zeroshard.save(tmp_path, numbered(number), extra=number)

    assert [(tmp_path / name).read_text() for name in theirs] == theirs
    assert len(names_in(tmp_path)) == len(theirs) + 3
    with refused("is a file, where a folder is needed"):
        zeroshard.save(tmp_path / theirs[0], numbered(3))


@pytest.mark.ranks(2)
def test_ranks_that_do_not_share_the_folder_are_told_so(tmp_path):
    own = tmp_path / f"host{dist.get_rank()}"
    own.mkdir()

    with mock.patch.object(commit, "_LAG", 0.1), refused("host1 .* a file system that all hosts share"):
        zeroshard.save(own, numbered(1))

    assert names_in(tmp_path / "host0") == []


@pytest.mark.ranks(2)
def test_a_background_save_holds_the_state_of_its_call_and_commits_unasked(tmp_path):
    training, go = Training().steps(1), threading.Event()
    expected, extra = training.state(), {"seen": torch.zeros(2), "list": [1]}

    with before_each_file_call(lambda _: go.wait(30)):
        saving = zeroshard.save(tmp_path, training.model, training.optimizer, extra, background=True)
        training.steps(2)
        extra["seen"] += 1
        extra["list"].append(2)
        assert manifest.NAME not in names_in(tmp_path)
        go.set()
        while not (tmp_path / manifest.NAME).exists():
            time.sleep(0.01)
    saving.wait()

    assert_same(zeroshard.load(tmp_path, training.model, training.optimizer), {"seen": torch.zeros(2), "list": [1]})
    assert_same(training.state(), expected)
    assert not any(thread.name == "zeroshard-save" for thread in threading.enumerate())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("rank", "heard_in"), [(0, "wait"), (1, "wait"), (1, "save"), (0, "load")])
def test_a_background_failure_is_raised_on_all_ranks_at_the_next_call(tmp_path, rank, heard_in):
    zeroshard.save(tmp_path, numbered(1), extra=1)
    model, names = numbered(2), names_in(tmp_path)

    with full_disk_on(rank):
        saving = zeroshard.save(tmp_path, model, extra=2, background=True)
        with refused(r"background save .* failed.*File too large"):
            saving.wait() if heard_in == "wait" else getattr(zeroshard, heard_in)(tmp_path, model)

    with refused("File too large"):
        saving.wait()
    assert (names_in(tmp_path), number_in(tmp_path)) == (names, 1)


@pytest.mark.ranks(2, fresh=True)
def test_a_disk_that_stalls_past_the_timeout_is_waited_for(tmp_path):
    model = zeroshard.prepare(nn.Linear(5, 7), stage=3, device=DEVICE, timeout=0.7)[0]
    stalls = iter([2.0 * dist.get_rank()])
    with before_each_file_call(lambda _: time.sleep(next(stalls, 0))):
        zeroshard.save(tmp_path, model, extra=1, background=True).wait()
    assert zeroshard.load(tmp_path, model) == 1


@cpu_only("an accelerator refuses a forked process")
@pytest.mark.ranks(2)
def test_a_child_that_is_forked_during_a_save_does_not_keep_the_folder_locked(tmp_path):
    go = threading.Event()
    with before_each_file_call(lambda _: go.wait(30)):
        saving = zeroshard.save(tmp_path, numbered(1), extra=1, background=True)
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)
        child.start()
        go.set()
        saving.wait()
    zeroshard.save(tmp_path, numbered(2), extra=2)
    child.kill()
    assert number_in(tmp_path) == 2


@pytest.mark.parametrize(("fails", "status", "left"), [(False, 0, 2), (True, 1, 1)])
def test_exit_finishes_a_background_save_and_reports_its_failure(tmp_path, fails, status, left):
    script = f"""
import os, sys, time, torch, zeroshard
model, _ = zeroshard.prepare(torch.nn.Linear(5, 7), device={DEVICE!r})
for number in (1, 2):
    for param in model.parameters():
        torch.nn.init.constant_(param, number)
    def slow(*names, rename=os.rename):
        time.sleep(0.3)
        if {fails} and number == 2:
            raise OSError(28, "No space left on device")
        rename(*names)
    os.rename = slow
    zeroshard.save(sys.argv[1], model, extra=number, background=number == 2)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=100)

    assert (done.returncode, "No space left" in done.stderr) == (status, fails), done.stderr
    assert on_ranks(1, number_in, tmp_path) == [left]


def test_a_failed_background_save_fails_a_rank_that_multiprocessing_has_started(tmp_path):
    def save():
        os.rename = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        zeroshard.save(tmp_path, numbered(1), background=True)

    with Job(1) as job:
        job.run(save)
        job.pipes[0].close()
        job.processes[0].join(30)
        assert job.processes[0].exitcode == 1


@pytest.mark.ranks(2)
def test_long_work_shows_progress_on_the_first_rank_and_short_work_none(tmp_path):
    model, output = numbered(1), io.StringIO()
    with contextlib.redirect_stderr(output):
        with mock.patch.object(progress, "DELAY", 60):
            zeroshard.save(tmp_path / "quick", model)
        with mock.patch.object(progress, "DELAY", 0):
            zeroshard.save(tmp_path / "slow", model)
            zeroshard.load(tmp_path / "slow", model)

    shown = [text in output.getvalue() for text in ("quick", "Saving slow: 100%", "Loading slow: 100%")]
    assert shown == [False, dist.get_rank() == 0, dist.get_rank() == 0]


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    return path.name


def offset_of(path, prefix):
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    entries = json.loads(content[8 : 8 + length])
    return 8 + length + [entry["data_offsets"][0] for key, entry in entries.items() if key.startswith(prefix)][-1]


def damages(folder, other):
    """Ways to spoil a checkpoint. Each returns the name that the error must hold."""
    index, (first, last) = folder / manifest.NAME, rank_files(folder)
    return [
        *(lambda key=key: flip(last, offset_of(last, key)) for key in ("model/", "optimizer/", "rank/model", "rank/r")),
        lambda: flip(first, offset_of(first, "model/codes")),
        lambda: flip(first, 40),
        lambda: flip(last, 7),
        lambda: flip(index, index.read_bytes().index(b'"eps":0.0') + 8),
        lambda: os.truncate(last, last.stat().st_size - 1) or last.name,
        lambda: os.truncate(index, 100) or index.name,
        lambda: last.unlink() or last.name,
        lambda: index.unlink() or index.name,
        lambda: last.unlink() or os.mkfifo(last) or last.name,
        lambda: shutil.copy(rank_files(other)[1], last).name,
        lambda: shutil.copy(first, last).name,
        lambda: shutil.copy(other / manifest.NAME, index) and rank_files(other)[0].name[:26],
    ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [0, 1], ids=["new optimizer", "used optimizer"])
def test_a_damaged_checkpoint_is_refused_by_name_and_changes_nothing(tmp_path, steps):
    good, other, folder = tmp_path / "good", tmp_path / "other", tmp_path / "damaged"
    Training().steps(2).save(good)
    Training().steps(3).save(other)
    training = Training(seed=1).steps(steps)
    before = training.state()

    def spoil(number):
        shutil.rmtree(folder, ignore_errors=True)
        return damages(shutil.copytree(good, folder), other)[number]()

    for number in range(len(damages(good, other))):
        name = on_first_rank(lambda number=number: spoil(number))
        with refused(name):
            training.load(folder)
        with refused(name):
            verify(folder)

    assert_same(training.state(), before)
    assert_same(training.steps(1).state(), Training(seed=1).steps(steps + 1).state())


def changed(**modules):
    def make():
        net = Net()
        for name, module in modules.items():
            setattr(net, name, module)
        return net

    return {"make_model": make}


def tied_more():
    net = Net()
    net.second.bias = net.first.bias
    return net


@pytest.mark.ranks(2)
def test_another_model_or_optimizer_is_refused_by_name_and_changes_nothing(tmp_path):
    Training().steps(1).save(tmp_path)
    short_statistics = nn.BatchNorm2d(5)
    short_statistics.running_var = ones(4)
    for options, complaint in [
        (changed(unused=nn.Linear(2, 3)), r"unused\.weight is \(3, 2\) .* but \(2, 2\)"),
        (changed(more=nn.Linear(2, 2)), r"more\.weight \(and 1 more\) is in the model but not in"),
        (changed(unused=None), r"unused\.weight .* but not in the model"),
        (changed(norm=nn.BatchNorm2d(5, track_running_stats=False)), r"norm\.running_mean .* but not in the model"),
        (changed(norm=short_statistics), r"size mismatch for norm\.running_var"),
        ({"make_model": tied_more}, r"second\.bias is tied to first\.bias"),
        ({"make_optimizer": sgd}, "the state of AdamW, not of SGD"),
        ({"make_optimizer": lambda params: torch.optim.AdamW(params[1:])}, "gain is not in group 0"),
        ({"make_optimizer": lambda params: torch.optim.AdamW([{"params": [p]} for p in params])}, "parameter groups"),
    ]:
        training = Training(seed=1, **options)
        before = training.state()
        with refused(complaint):
            training.load(tmp_path)
        assert_same(training.state(), before)


@pytest.mark.ranks(2)
def test_the_users_code_failing_on_one_rank_undoes_the_load_on_all(tmp_path):
    Training().steps(2).save(tmp_path)
    training = Training(seed=1).steps(1)
    before = training.state()
    training.optimizer.register_load_state_dict_post_hook(lambda _: 1 / dist.get_rank())

    with refused("ZeroDivisionError"):
        training.load(tmp_path)

    assert_same(training.state(), before)


@pytest.mark.ranks(2)
def test_wrong_arguments_are_refused_on_all_ranks(tmp_path):
    training = Training().steps(1)
    model, optimizer, first = training.model, training.optimizer, dist.get_rank() == 0
    for number in (0, 1):
        zeroshard.save(tmp_path / str(number), model)

    with refused("is not prepared"):
        zeroshard.save(tmp_path, mlp())
    with refused("takes the prepared model, not a PosixPath"):
        zeroshard.save(model, tmp_path)
    with refused("takes a path first"):
        zeroshard.save(tmp_path if first else None, model)
    with refused("this dict is not one"):
        zeroshard.save(tmp_path, model, {"step": 1})
    with refused("different things"):
        zeroshard.save(tmp_path, model, optimizer if first else None)
    with refused("parameters that are not in this model"):
        zeroshard.save(tmp_path, numbered(1), optimizer)
    with zeroshard.gathered(model.conv), refused("within zeroshard.gathered"):
        zeroshard.save(tmp_path, model)
    with refused("the state of 0 optimizers"):
        zeroshard.load(tmp_path / "0", model, optimizer)
    with refused("different checkpoints"):
        zeroshard.load(tmp_path / str(dist.get_rank()), model)
    with refused("no checkpoint in"):
        zeroshard.load(tmp_path / "nowhere", model)


def test_a_save_that_one_rank_makes_alone_is_an_error_and_no_hang(tmp_path):
    def loop():
        training = Training()
        with refused(r"rank 0 is in zeroshard\.save\(\)"):
            training.save(tmp_path) if dist.get_rank() == 0 else training.steps(1)

    with Job(2) as job:
        job.run(loop)


def groups_of(*members):
    groups = [dist.new_group(ranks) for ranks in members]
    return next(group for group, ranks in zip(groups, members, strict=True) if dist.get_rank() in ranks)


def test_model_parallel_parts_are_one_checkpoint(tmp_path):
    def save():
        options = {"process_group": groups_of([0, 2], [1, 3]), "model_parallel_group": groups_of([0, 1], [2, 3])}
        part = dist.get_rank() % 2
        training = Training(seed=part, make_model=lambda: Net(11 + part), **options).steps(1)
        training.save(tmp_path, background=True).wait()
        expected = training.state()
        with full_disk_on(3), refused("File too large"):
            training.steps(1).save(tmp_path)
        assert_same(training.load(tmp_path).state(), expected)
        return expected

    def load(expected):
        options = {"process_group": groups_of([0], [1]), "model_parallel_group": dist.group.WORLD}
        training = Training(seed=5, make_model=lambda: Net(11 + dist.get_rank()), **options)
        assert_same(training.load(tmp_path).state(), expected[dist.get_rank()])
        with refused("2 model-parallel parts"):
            Training().load(tmp_path)

    on_ranks(2, load, on_ranks(4, save))


@pytest.mark.ranks(4)
def test_replicated_shards_resume(tmp_path):
    training = Training(shard_size=2).steps(1)
    training.save(tmp_path)
    expected = training.state()

    assert_same(Training(seed=1).load(tmp_path).state(), expected)


@pytest.mark.ranks(2)
def test_separate_groups_cannot_overwrite_one_another(tmp_path):
    model, _ = zeroshard.prepare(mlp().to(DEVICE), process_group=groups_of([0], [1]))

    for write in (zeroshard.save, zeroshard.export):
        try:
            write(tmp_path, model)
            outcome = "written"
        except zeroshard.ZeroshardError as error:
            outcome = str(error)
        dist.all_gather_object(outcomes := [None, None], outcome)

        assert outcomes.count("written") == 1
        assert any("would overwrite" in outcome for outcome in outcomes)
