"""One rank of a job. Its weights after each step are known, since `trajectory` trains the same model unsharded."""

import contextlib
import copy
import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from support.paths import DEVICE, SIMULATED
from torch import nn

import zeroshard
from soak.plans import TIMEOUT, TOGETHER, WITHIN

WIDTH = 96
DECAY = 0.99
PREPARING, TRAINING = 1, 2  # a rank's progress is TRAINING plus its steps


class Struck(Exception):
    """The user's own error."""


def build():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)))


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def batch(step, rank):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * step + rank))


def flat(weights):
    return torch.cat([weights[name].flatten().cpu() for name in sorted(weights)])


def decays(plan, step):
    return sum(event.kind == "edit" and event.step == step for event in plan.events)


def trajectory(plan):
    """All the weights that plain training passes through: before each step, after each edit, and at the end."""
    model = build()
    optimizer, seen = optimizer_for(model), []
    for step in range(plan.steps):
        seen.append(flat(model.state_dict()))
        for _ in range(decays(plan, step)):
            model[0][0].weight.data.mul_(DECAY)
            seen.append(flat(model.state_dict()))
        model(torch.cat([batch(step, rank) for rank in range(plan.ranks)])).sub(0.3).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*seen, flat(model.state_dict())]


class Rank:
    def __init__(self, plan, rank, folder, progress, saves):
        self.plan, self.rank, self.folder, self.progress, self.saves = plan, rank, folder, progress, saves
        self.done = 0
        self.threads, self.errors = [], []
        self.background = None

    def run(self):
        """Returns the number of steps made, and the final weights unless a signal has ended the job."""
        plan = self.plan
        model = build().to(DEVICE)
        optimizer = optimizer_for(model)
        self.progress[self.rank] = PREPARING
        zeroshard.prepare(model, optimizer, stage=plan.stage, units=[nn.Linear], timeout=TIMEOUT)
        self.model, self.optimizer = model, optimizer
        self.stop = zeroshard.StopSignal() if plan.fault == "stop signal" else None
        if plan.fault == "handler":
            signal.signal(signal.SIGTERM, lambda *_: (self.save(), sys.exit()))
        if plan.fault == "exception":
            signal.signal(signal.SIGUSR1, self.raise_struck)
        self.save()
        try:
            self.train()
        except KeyboardInterrupt:
            self.save()
            return self.done, None
        finally:
            signal.alarm(0)
        if self.stop is not None and self.stop.requested:
            self.save()
            return self.done, None
        return self.done, self.end()

    def raise_struck(self, *_):
        signal.signal(signal.SIGALRM, self.raise_struck)
        signal.alarm(5)  # Python drops an exception that is raised in a finalizer or around a fork
        raise Struck("a bad batch")

    def train(self):
        for step in range(self.plan.steps):
            self.progress[self.rank] = TRAINING + step
            with contextlib.ExitStack() as hooks:
                for event in (event for event in self.plan.events if event.step == step):
                    if event.kind in WITHIN:
                        hooks.enter_context(self.hook_for(event))
                    elif event.kind in TOGETHER or event.rank == self.rank:
                        getattr(self, "do_" + event.kind.replace(" ", "_"))(event)
                self.step(self.model, self.optimizer, step)
            self.done = step + 1
            if self.stop is not None and self.stop.requested:
                return
        while self.plan.fault in ("stop signal", "ctrl-c", "handler", "exception"):  # until it comes
            self.progress[self.rank] = TRAINING + self.plan.steps
            self.optimizer.param_groups[0]["lr"] = 0.0
            self.step(self.model, self.optimizer, 0)
            self.done += 1
            if self.stop is not None and self.stop.requested:
                return

    def step(self, model, optimizer, step):
        model(batch(step, self.rank).to(DEVICE)).sub(0.3).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def end(self):
        for thread in self.threads:
            thread.join()
        if self.errors:
            raise self.errors[0]
        if self.background is not None:
            self.background.wait()
        self.progress[self.rank] = TRAINING + self.plan.steps
        if self.plan.ending == "release":
            zeroshard.release(self.model)
        weights = flat(self.model.state_dict())
        if self.plan.ending == "destroy":
            dist.destroy_process_group()
        return weights.tolist()

    def save(self, background=False):
        self.background = zeroshard.save(f"{self.folder}/checkpoint", self.model, self.optimizer, background=background)
        self.saves[self.rank] += not background

    def come_late(self, event):
        time.sleep(event.seconds * (event.rank == self.rank))

    def hook_for(self, event):
        """Have the event happen within the next step, and not in another thread's passes."""
        is_late, in_forward = event.kind.startswith("late"), event.kind.endswith("forward")

        def act(*_):
            if is_late:
                self.come_late(event)
            else:
                dist.all_reduce(total := torch.ones(1, device=DEVICE))
                total.item()

        def hook(module, args, output):
            if output.requires_grad:
                act() if in_forward else output.register_hook(act)

        layer = 1 if is_late else 0 if (event.rank == self.rank) == in_forward else 2
        return self.model[layer].register_forward_hook(hook)

    # What one rank does alone

    def do_sleep(self, event):
        time.sleep(event.seconds)

    def do_loop(self, event):
        end = time.monotonic() + event.seconds
        while time.monotonic() < end:
            sum(value for value in range(1000) if value < 0)

    def do_lock(self, event):
        ctypes.PyDLL(None).usleep(int(1e6 * event.seconds))  # a call that keeps Python's global lock

    def do_evaluate(self, event):
        with torch.no_grad():
            return self.model(batch(0, 0).to(self.model[0][0].bias.device)).sum().item()

    def do_state_dict(self, event):
        copy.deepcopy(self.model.state_dict())

    def do_thread(self, event):
        def evaluate():
            try:
                for _ in range(5):
                    self.do_evaluate(event)
                    self.model[1][0].weight.norm().item()
            except BaseException as error:
                self.errors.append(error)

        self.threads.append(threading.Thread(target=evaluate, daemon=True))
        self.threads[-1].start()

    def do_fork(self, event):
        def child():
            signal.alarm(20)
            try:
                self.do_evaluate(event)
            finally:
                os._exit(0)

        if not SIMULATED:  # a forked process cannot use an accelerator
            multiprocessing.get_context("fork").Process(target=child, daemon=True).start()

    # What all ranks do, with one of them late

    def do_barrier(self, event):
        self.come_late(event)
        dist.barrier()

    def do_async(self, event):
        self.come_late(event)
        work = dist.all_reduce(torch.ones(1, device=DEVICE), async_op=True)
        if self.rank == 0:
            work.wait()
        self.optimizer.step()  # an agreement, which changes nothing since there are no gradients
        work.wait()

    def do_send(self, event, any_source=False):
        if SIMULATED:  # which has no sends
            return
        self.come_late(event)
        if self.rank == 0:
            for source in range(1, self.plan.ranks):
                dist.recv(torch.ones(1), None if any_source else source, tag=any_source)
        else:
            dist.send(torch.ones(1), 0, tag=any_source)

    do_any_source = functools.partialmethod(do_send, any_source=True)

    def do_group(self, event):
        self.come_late(event)
        group = dist.new_group([0, self.plan.ranks - 1])
        if self.rank in (0, self.plan.ranks - 1):
            dist.all_reduce(torch.ones(1, device=DEVICE), group=group)

    def do_save(self, event):
        self.come_late(event)
        self.save()

    def do_background_save(self, event):
        self.come_late(event)
        self.save(background=True)

    def do_edit(self, event):
        self.come_late(event)
        next(self.model.parameters()).data.mul_(DECAY)

    def do_other_model(self, event):
        self.come_late(event)
        model = build().to(DEVICE)
        self.step(*zeroshard.prepare(model, optimizer_for(model), stage=3, timeout=TIMEOUT), 0)
