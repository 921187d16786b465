"""Fine-tune LoRA adapters on a 4-bit language model that is never whole on any rank. It needs peft and bitsandbytes.

zeroshard launch --ranks 2 examples/qlora.py
"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers

import zeroshard


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a transformers name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", help="a folder for the adapters")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    quantised = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with zeroshard.sharded_init():
        base = transformers.AutoModelForCausalLM.from_pretrained(options.model, quantization_config=quantised)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=5e-4)
    model, optimizer = zeroshard.prepare(model, optimizer)

    text = "\n".join(topics.values())[:50_000]
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False)
    rank, rows = dist.get_rank(), tokens.input_ids[0].unfold(0, 64, 64)
    for step in range(options.steps):
        batch = rows[(step * dist.get_world_size() + rank) % len(rows)][None].to(model.device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

    if rank == 0:
        print(zeroshard.memory_report(model))
        if options.out:  # peft would otherwise gather the whole state dict, base included
            adapters = {name: param.detach().clone() for name, param in model.named_parameters() if param.requires_grad}
            model.save_pretrained(options.out, state_dict=adapters)
    return model


if __name__ == "__main__":
    main()
