"""Any thread may read a weight or evaluate while the loop trains. A forked child keeps its weights or is refused."""

import multiprocessing
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.models import mlp, prepared, train
from support.oracle import STAGES, Run, ShardedRun
from support.paths import cpu_only

import zeroshard

FORK = multiprocessing.get_context("fork")
STEPS = 12


def evaluate(model):
    with torch.no_grad():
        return model(torch.ones(5, device=model[0].bias.device)).cpu()


def read(model):
    return model[2].weight.detach().cpu().clone()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_other_threads_see_the_weights_of_some_whole_step_and_change_no_result(stage):
    run, expected = Run(), {evaluate: [], read: []}
    model, optimizer = prepared(run, mlp())
    for step in range(STEPS + 1):
        train(run, model, optimizer, steps=step > 0)
        for look, values in expected.items():
            values.append(look(model))

    run, seen, over = ShardedRun(stage=stage), [], threading.Event()
    model, optimizer = prepared(run, mlp())

    def keep_looking(look):
        while not over.is_set():
            try:
                seen.append((look, look(model)))
            except Exception as error:
                seen.append((look, error))
                return
            time.sleep(0.001)

    threads = [threading.Thread(target=keep_looking, args=[look]) for look in (evaluate, evaluate, read)]
    for thread in threads:
        thread.start()
    try:
        train(run, model, optimizer, steps=STEPS)
    finally:
        over.set()
        for thread in threads:
            thread.join()

    assert {look for look, _ in seen} == set(expected)
    for look, value in seen:
        if isinstance(value, Exception):
            raise value
        assert any(torch.allclose(value, known, atol=1e-5) for known in expected[look])
    torch.testing.assert_close(evaluate(model), expected[evaluate][-1])


def in_a_child(function):
    """Fork now. The result is a function that lets the child run, and gives what it returned or its refusal."""
    ours, theirs = FORK.Pipe()

    def child():
        theirs.recv()
        try:
            theirs.send(function().tolist())
        except zeroshard.ZeroshardError as error:
            theirs.send(str(error))

    process = FORK.Process(target=child, daemon=True)
    process.start()

    def finish():
        ours.send(None)
        assert ours.poll(20)
        process.join()
        return ours.recv()

    return finish


@cpu_only("an accelerator itself refuses a forked process")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_a_forked_child_keeps_the_weights_of_the_fork_or_is_refused_and_never_harms_its_parent(stage):
    def edit():
        model[0].weight.data.add_(1)
        return evaluate(model)

    def step():
        train(run, model, optimizer, steps=1)
        return evaluate(model)

    run = ShardedRun(stage=stage)
    model, optimizer = prepared(run, mlp(width=170))
    train(run, model, optimizer, steps=1)
    before = evaluate(model)
    at_once, late, editor, trainer = map(in_a_child, [lambda: evaluate(model)] * 2 + [edit, step])

    first, _, refusal = at_once(), editor(), trainer()
    dist.barrier()
    assert "forked process" in refusal
    assert first == before.tolist() or (stage == 3 and "forked process" in first)
    torch.testing.assert_close(evaluate(model), before, rtol=0, atol=0)

    assert not torch.equal(step(), before)
    dist.barrier()
    last = late()
    assert last == before.tolist() or "forked process" in last
