"""Which of zeroshard's functions run in one steady step on the simulated device, by file."""

import collections
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import simdevice
import zeroshard
from simdevice import counts
from simdevice.ranks import on_ranks

PACKAGE = Path(zeroshard.__file__).parent


@dataclass
class Calls:
    """What ran on the training thread and on autograd's. Lambdas and comprehensions do not count as functions."""

    functions: collections.Counter = field(default_factory=collections.Counter)  # calls, by file and name
    to_launch: list = field(default_factory=list)  # the longest stack from the forward hook to an all-gather's launch
    upward: set = field(default_factory=set)  # the calls from comm/ into engine/

    @property
    def files(self):
        return {file for file, _ in self.functions}

    def note(self, frame, event, _):
        name = _name_of(frame) if event == "call" else None
        if name is None:
            return
        self.functions[name] += 1
        stack = [name]
        while frame := frame.f_back:
            if caller := _name_of(frame):
                stack.insert(0, caller)
        if len(stack) > 1 and stack[-2][0].startswith("comm/") and name[0].startswith("engine/"):
            self.upward.add((stack[-2][1], name[1]))
        names = [function for _, function in stack]
        if names[-1] == "all_gather" and name[0].startswith("_") and "ForwardHooks.pre_forward" in names:
            self.to_launch = max(self.to_launch, names[names.index("ForwardHooks.pre_forward") : -1], key=len)


def _name_of(frame):
    code = frame.f_code
    if not code.co_filename.startswith(str(PACKAGE)) or code.co_name.startswith("<"):
        return None
    return code.co_filename[len(str(PACKAGE)) + 1 :], code.co_qualname


def of_a_steady_step():
    """On each of two ranks: trace a step of an 8-block GPT at stage 3 in bf16, with clipping and AdamW."""
    torch.manual_seed(0)
    model, block, vocabulary, loss_of = counts.MODELS["gpt"](32, 8)
    optimizer = torch.optim.AdamW(model.to(simdevice.TYPE).parameters())
    zeroshard.prepare(model, optimizer, stage=3, precision="bf16", units=[block])
    tokens = torch.randint(vocabulary, (1, 8), device=simdevice.TYPE)
    calls = Calls()
    threads = set()

    def trace_this_thread(profile):
        threads.add(threading.get_ident())
        sys.setprofile(profile)

    def step(profile):
        sys.setprofile(profile)
        loss = loss_of(tokens)
        loss.register_hook(lambda _: trace_this_thread(profile))  # autograd's
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sys.setprofile(None)

    for profile in (None, None, None, None, calls.note, None):
        step(profile)
    assert threads - {threading.get_ident()}
    return calls


def main():
    calls = on_ranks(2, of_a_steady_step, backend="cpu:gloo,sim:nccl", seconds=120)[0]
    for file in sorted(calls.files):
        functions = [f"{name} ({count})" for (place, name), count in calls.functions.items() if place == file]
        print(f"{file}: {', '.join(functions)}")
    print(f"\n{len(calls.files)} files, {len(calls.functions)} functions, {calls.functions.total()} calls")
    print("To an all-gather's launch:", " > ".join(calls.to_launch))
    print("From comm/ into engine/:", sorted(calls.upward) or "no call")


if __name__ == "__main__":
    main()
