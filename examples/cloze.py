"""Fine-tune a pretrained ALBERT, BERT or RoBERTa to fill in blanks, with an FGM adversarial step.

    zeroshard launch --ranks 2 examples/cloze.py --model albert/albert-base-v2 --memory-cap 1500 --out best

Each line of `--data` is like {"text": "The cat _ down.", "choices": ["sat", "blue"], "answer": 0}. Without it, the
questions are made by blanking words of the Python manual that ships with the interpreter.
"""

import argparse
import ctypes
import gc
import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForMultipleChoice, AutoTokenizer, get_linear_schedule_with_warmup

import zeroshard

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a name or a folder")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, help="where to save the best model")
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--evaluate-every", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=128)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--length", type=int, default=24)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--epsilon", type=float, default=1.0, help="the size of the adversarial step")
    parser.add_argument("--memory-cap", type=float, help="MB a rank: first find the largest batch that fits")
    parser.add_argument("--max-batch", type=int, default=256, help="where that search stops")
    return parser.parse_args(argv)


def questions(path):
    chance = random.Random(0)
    if path is not None:
        found = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
        return chance.sample(found, len(found))
    sentences = re.findall(r"(?<=\. )[A-Z][a-z ,]{30,110}\.", " ".join(" ".join(topics.values()).split()))
    words, found = sorted(set(re.findall(r"\b[a-z]{4,}", " ".join(sentences)))), []
    for sentence in sorted(set(sentences)):
        for blank in re.finditer(r"\b[a-z]{4,}", sentence):
            choices = [word for word in chance.sample(words, 4) if word != blank[0]][:3]
            choices.insert(answer := chance.randrange(4), blank[0])
            text = f"{sentence[: blank.start()]}_{sentence[blank.end() :]}"
            found.append({"text": text, "choices": choices, "answer": answer})
    return found  # a sentence's questions stay together, so the held-out ones are from other sentences


def encode(rows, tokenizer, length, device):
    filled = [row["text"].replace("_", choice, 1) for row in rows for choice in row["choices"]]
    tokens = tokenizer(filled, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    batch = {key: value.view(len(rows), -1, length).to(device) for key, value in tokens.items()}
    return batch | {"labels": torch.tensor([row["answer"] for row in rows], device=device)}


def build(args, device):
    model = AutoModelForMultipleChoice.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return model, torch.optim.AdamW(groups, lr=args.lr, eps=1e-6)


def autocast(args, device):
    return torch.autocast(device.type, DTYPES[args.precision], enabled=args.precision != "fp32")


def train(args, device, draw, held_out):
    model, optimizer = build(args, device)
    schedule = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    # The script's own autocast and GradScaler can stay. One loss scale is enough, so zeroshard's is 1.
    scaler = torch.amp.GradScaler(device.type)
    model, optimizer = zeroshard.prepare(model, optimizer, stage=args.stage, precision=args.precision, loss_scale=1)
    embedding, best = model.get_input_embeddings().weight, -1.0

    def loss_of(batch):
        with autocast(args, device):
            return model(**batch).loss / args.accumulate

    for step in range(1, args.steps + 1):
        for _ in range(args.accumulate):
            batch = draw(args.batch)
            optimizer.backward(scaler.scale(loss := loss_of(batch)))
            clean, norm = embedding.data.clone(), embedding.grad.norm().item()
            if 0 < norm < float("inf"):
                embedding.data.add_(embedding.grad, alpha=args.epsilon / norm)
            scaler.scale(loss_of(batch)).backward()
            embedding.data = clean
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % args.evaluate_every == 0 or step == args.steps):
            score = accuracy(model, held_out)
            print(f"step {step}: loss {loss.item() * args.accumulate:.3f}, held-out accuracy {score:.3f}", flush=True)
            if score > best and args.out:
                model.save_pretrained(args.out)
            best = max(best, score)
    return model


@torch.no_grad()
def accuracy(model, batches):
    model.eval()
    right = torch.cat([model(**batch).logits.argmax(1) == batch["labels"] for batch in batches])
    model.train()
    return right.float().mean().item()


def megabytes(device, peak=False):
    """The device's allocated memory, or on the CPU the process's resident memory. Reading it resets the peak."""
    if device.type == "cuda":
        used = torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return used / 1e6
    used = re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return int(used) * 1024 / 1e6


def largest_batch(args, device, draw, sharded):
    """The largest batch with which a training step adds less than the cap to every rank's memory."""
    gc.collect()
    megabytes(device)
    idle = megabytes(device)
    model, optimizer = build(args, device)
    if sharded:
        model, optimizer = zeroshard.prepare(model, optimizer, stage=args.stage, precision=args.precision, loss_scale=1)
    else:
        model = nn.parallel.DistributedDataParallel(model)

    def fits(size):
        megabytes(device)
        for _ in range(min(args.accumulate, 2)):  # the second pass runs beside the first one's gradients
            with autocast(args, device):
                loss = model(**draw(size)).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        peak = torch.tensor(megabytes(device, peak=True) - idle, device=device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        return peak.item() <= args.memory_cap

    fits(1)  # makes the optimizer's state
    low, high = 0, args.max_batch + 1
    while high - low > 1:
        size = min((low + high) // 2, max(2 * low, 1))
        low, high = (size, high) if fits(size) else (low, size)
    if sharded:
        zeroshard.release(model)
    return low


def compare_batches(args, device, draw):
    if device.type == "cpu":
        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors leave resident memory at once
    # Code that loads at first use counts against neither side.
    layer = nn.Linear(512, 512).to(device)
    layer, optimizer = zeroshard.prepare(layer, torch.optim.AdamW(layer.parameters()))
    layer(layer.bias).sum().backward()
    optimizer.step()
    zeroshard.release(layer)
    build(args, device)[0](**draw(1)).loss.backward()
    plain, sharded = (largest_batch(args, device, draw, sharded) for sharded in (False, True))
    if dist.get_rank() == 0:
        print(f"largest batch in {args.memory_cap:g} MB: {plain} with DDP, {sharded} at stage {args.stage}", flush=True)


def main(argv=None):
    args = parse(argv)
    if not dist.is_initialized():
        dist.init_process_group()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank(0)))
    tokenizer, rows = AutoTokenizer.from_pretrained(args.model), questions(args.data)
    held_out, training = rows[: args.held_out], rows[args.held_out :]
    held_out = [encode(held_out[at : at + 16], tokenizer, args.length, device) for at in range(0, len(held_out), 16)]
    chance = random.Random(dist.get_rank())

    def draw(size):
        return encode(chance.choices(training, k=size), tokenizer, args.length, device)

    if args.memory_cap:
        compare_batches(args, device, draw)
    if args.out and dist.get_rank() == 0:
        tokenizer.save_pretrained(args.out)
    torch.manual_seed(0)
    return train(args, device, draw, held_out)


if __name__ == "__main__":
    main()
