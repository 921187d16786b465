"""The two sides of the loop. `models` and `optimizers` are by rank: plain PyTorch has them all, and a rank its own."""

import contextlib
import copy

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.paths import DEVICE
from torch import nn

import zeroshard
from combinations.comparing import copied, require_equal
from combinations.models import Network, optimizers_for
from combinations.plans import MAX_NORM, completed, rounds


class PlainSide:
    """Every rank's model in one process, with gradients averaged before the step."""

    device = "cpu"

    def __init__(self, plan):
        torch.manual_seed(0)
        self.plan, self.models = plan, {0: Network(plan)}
        self.optimizers = {0: optimizers_for(self.models[0], plan.optimizer)}

    def begin(self, phase):
        """Give each of the phase's ranks what it had, and a new rank what the first had, as a load does."""
        self.phase = phase
        before = {rank: (self.models[rank], self.optimizers[rank]) for rank in self.models}
        self.models, self.optimizers = {}, {}
        for rank in range(phase.ranks):
            self.models[rank], self.optimizers[rank] = copy.deepcopy(before.get(rank, before[0]))

    def backward(self, rank, compute_loss, synced):
        compute_loss(self.models[rank]).backward()

    def average(self):
        for name, _ in self.models[0].named_parameters():
            copies = [model.get_parameter(name) for model in self.models.values()]
            grads = [param.grad for param in copies if param.grad is not None]
            if grads and not name.startswith("own."):
                mean = sum(grads) / len(copies)
                for param in copies:
                    param.grad = mean.clone()

    def clip(self, optimizer):
        return nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], MAX_NORM)

    def step(self):
        for copies in zip(*self.optimizers.values(), strict=True):
            grads = [p.grad for each in copies for group in each.param_groups for p in group["params"]]
            if all(grad is None or grad.isfinite().all() for grad in grads):
                for optimizer in copies:
                    if "max_grad_norm" in self.phase.options:
                        self.clip(optimizer)
                    optimizer.step()

    def gathered(self, module):
        return contextlib.nullcontext()

    def round_trip(self, action):
        """Do nothing, since a round trip must change nothing."""


class ShardedSide:
    """This rank's prepared model."""

    device = DEVICE

    def __init__(self, plan, phase, folder):
        self.plan, self.phase, self.folder, self.rank = plan, phase, folder, dist.get_rank()
        self.options = completed(phase.options, folder)
        torch.manual_seed(0)
        with zeroshard.sharded_init(**self.options) if phase.sharded_init else contextlib.nullcontext():
            self.model = self.called = Network(plan)
        self.trained = [param for param in self.model.parameters() if param.requires_grad]
        if phase.ddp == "before":
            self.model.to(DEVICE)
        self.models, self.optimizers = {self.rank: self.model}, {self.rank: optimizers_for(self.model, plan.optimizer)}
        if phase.ddp == "before":
            self.called = nn.parallel.DistributedDataParallel(self.model, broadcast_buffers=False)
        zeroshard.prepare(self.called, self.optimizers[self.rank][0], **self.options)
        if phase.ddp == "after":
            self.called = nn.parallel.DistributedDataParallel(self.model, broadcast_buffers=False)

    def backward(self, rank, compute_loss, synced):
        with contextlib.nullcontext() if synced else self.called.no_sync():
            self.optimizers[rank][0].backward(compute_loss(self.called))

    def average(self):
        """Do nothing, since backward or the step does it."""

    def clip(self, optimizer):
        return optimizer.clip_grad_norm(MAX_NORM)

    def step(self):
        for optimizer in self.optimizers[self.rank]:
            optimizer.step()

    def gathered(self, module):
        return zeroshard.gathered(module)

    def state(self):
        """Return copies of the weights, the buffers and the optimizers' state, by name."""
        state = dict(self.model.state_dict())
        for number, optimizer in enumerate(self.optimizers[self.rank]):
            for index, values in optimizer.state_dict()["state"].items():
                state |= {f"optimizer {number} {index} {key}": value for key, value in values.items()}
        return copied(state)

    def round_trip(self, action):
        """Take the state out and put it back, which must leave it as it was."""
        model, optimizers = self.model, self.optimizers[self.rank]
        before = self.state()
        if action == "reload":
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        elif action == "state":
            for optimizer in optimizers:
                optimizer.load_state_dict(optimizer.state_dict())
        elif action == "rollback":
            zeroshard.save(f"{self.folder}/rollback", model, optimizers, background=self.phase.background)
            model.embed.weight.add_(1)
            zeroshard.load(f"{self.folder}/rollback", model, optimizers)
        elif action == "export":
            zeroshard.export(f"{self.folder}/export", model)
            if self.rank == 0:
                require_equal(load_file(f"{self.folder}/export/model.safetensors"), before, "the export", subset=True)
        elif action == "offloaded":
            with zeroshard.offloaded(model):
                require_equal(self.state(), before, "the state within `offloaded`")
        elif action == "stream":
            streamed = {name: weight.cpu() for name, weight in zeroshard.stream_weights(model)}
            require_equal(streamed, before, "the stream of weights", subset=True)
        elif action == "release" and self.phase.ddp is None:
            zeroshard.release(model)
            own = {name: buffer.clone() for name, buffer in model.named_buffers()}  # `prepare` gives it rank 0's
            # What is frozen at `prepare` has buckets of its own, and is never rounded. The next phase freezes it only
            # afterwards, and would not be this run's resumption.
            must_match = rounds(self.options) or any(phase.repeats for phase in self.plan.phases)
            thawed = [param for param in self.trained if not param.requires_grad and must_match]
            for param in thawed:
                param.requires_grad_(True)
            zeroshard.prepare(model, optimizers[0], **self.options)
            for param in thawed:
                param.requires_grad_(False)
            model.load_state_dict(own, strict=False)
        rounds_again = action == "release" and self.options.get("compact_state")
        if not rounds_again:
            require_equal(self.state(), before, f"the state after `{action}`")
