"""Train a small Llama with tensor parallelism between pairs of ranks, and ZeRO across the pairs. It needs transformers.

zeroshard launch --ranks 4 examples/llama_2d.py --out llama
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zeroshard

BATCH, LENGTH = 8, 64
PLAN = {
    **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
    **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
}


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def train(model, optimizer, steps, replica=0, replicas=1):
    """The ranks of a pair compute one batch together, so they must be given the same."""
    rows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH, LENGTH)
    for step in range(steps):
        batch = rows[step :: len(rows) // BATCH][:BATCH].chunk(replicas)[replica].to(model.device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # of the whole model
        optimizer.step()
        optimizer.zero_grad()
        if os.environ.get("RANK", "0") == "0":
            print(f"step {step + 1}: loss {loss.item():.3f}, gradient norm {norm.item():.3f}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=2, help="the ranks that share each layer")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", help="a folder for the ordinary, unsplit model")
    options = parser.parse_args(arguments)

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    replicas = int(os.environ["WORLD_SIZE"]) // options.tp
    mesh = init_device_mesh(device.type, (replicas, options.tp), mesh_dim_names=("dp", "tp"))
    model = build().to(device)
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], PLAN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer = zeroshard.prepare(model, optimizer, stage=3, process_group=mesh["dp"])

    train(model, optimizer, options.steps, mesh.get_local_rank("dp"), replicas)
    if options.out:
        zeroshard.export(options.out, model)
    return model


if __name__ == "__main__":
    main()
