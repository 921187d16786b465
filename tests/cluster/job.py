"""A job that is told nothing of its ranks, and the same training in plain PyTorch on all their batches."""

import torch

import zeroshard


def train(rank=None, size=1):
    """With a rank, it is that one of a sharded job. It returns the weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if rank is not None:
        zeroshard.prepare(model, optimizer, stage=3)
    for _ in range(4):
        inputs = torch.randn(12, 8).chunk(size)[rank or 0]
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([each.flatten() for each in model.state_dict().values()]).tolist()


if __name__ == "__main__":
    zeroshard.prepare(torch.nn.Linear(1, 1))
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.testing.assert_close(train(rank, size), train(), rtol=1e-5, atol=1e-6)
    print(f"rank {rank} of {size} has trained\n", end="")
