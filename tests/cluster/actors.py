"""Trains within two Ray actors, which get their ranks as RL libraries give them: in the environment."""

import os

import job
import ray
import torch


@ray.remote
class Worker:
    def train(self, rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        return job.train(rank, 2)


ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
# With more than one, Ray runs the calls on threads of its own, and not on the main one.
workers = [Worker.options(max_concurrency=threads).remote() for threads in (1, 2)]
for _ in range(2):
    for weights in ray.get([worker.train.remote(rank) for rank, worker in enumerate(workers)]):
        torch.testing.assert_close(weights, job.train(), rtol=1e-5, atol=1e-6)
print("the actors have trained")
