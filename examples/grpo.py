"""Train a pretrained GPT-2 with GRPO to write digits. Each rank has an inference copy in a process of its own.

    zeroshard launch --ranks 2 examples/grpo.py --steps 50

The copy stands in for an engine such as vLLM on the same card. It is on the device only during a rollout, while the
training state is on the host.
"""

import argparse
import contextlib

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from transformers import AutoModelForCausalLM, AutoTokenizer

import zeroshard

PROMPTS = ["The number is", "It happened in", "The score was", "The price fell to"]


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--group", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--length", type=int, default=8, help="of a completion, in tokens")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--beta", type=float, default=0.04, help="the weight of the distance from the reference")
    parser.add_argument("--check", action="store_true", help="compare the copy with the masters after each step")
    return parser.parse_args(argv)


class InferenceEngine:
    """Lives in the other process."""

    def __init__(self, name, seed):
        torch.manual_seed(seed)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()

    def move(self, device):
        self.model.to(device)
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()

    def take(self, name, weight):
        self.model.state_dict()[name].copy_(weight)

    def has(self, name, weight):
        return torch.equal(self.model.state_dict()[name].cpu(), weight.cpu())

    def generate(self, prompt, group, length):
        tokens = torch.tensor([prompt] * group, device=self.model.device)
        settings = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": True, "top_k": 0}
        return self.model.generate(tokens, attention_mask=torch.ones_like(tokens), pad_token_id=0, **settings).tolist()


def serve(connection, *arguments):
    engine = InferenceEngine(*arguments)
    while request := connection.recv():
        answer = getattr(engine, request[0])(*request[1:])
        del request  # its tensor is the trainer's memory
        connection.send(answer)


@contextlib.contextmanager
def inference_engine(*arguments):
    """Start the other process, and give a function that calls a method there."""
    ours, theirs = mp.Pipe()
    process = mp.get_context("spawn").Process(target=serve, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()

    def call(*request):
        ours.send(request)
        return ours.recv()

    yield call
    ours.send(None)
    process.join()


def log_probabilities(model, tokens, length):
    logits = model(tokens[:, :-1], use_cache=False).logits[:, -length:]
    return logits.log_softmax(-1).gather(-1, tokens[:, -length:, None]).squeeze(-1)


def main(argv=None):
    options = parse(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with zeroshard.sharded_init():
        policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    policy, optimizer = zeroshard.prepare(policy, torch.optim.AdamW(policy.parameters(), options.lr), max_grad_norm=1.0)
    zeroshard.prepare(reference)
    rank, device = dist.get_rank(), policy.device

    with inference_engine(options.model, rank) as engine:
        for step in range(options.steps + 1):
            prompt = tokenizer(PROMPTS[(step + rank) % len(PROMPTS)]).input_ids
            with zeroshard.offloaded(policy, reference):
                engine("move", device)
                for name, weight in zeroshard.stream_weights(policy, dtype=torch.bfloat16):
                    engine("take", name, weight)
                rows = engine("generate", prompt, options.group, options.length)
                engine("move", "cpu")
            if options.check:
                assert all(engine("has", name, master.bfloat16()) for name, master in policy.state_dict().items())

            texts = [[tokenizer.decode(token) for token in row[-options.length :]] for row in rows]
            rewards = torch.tensor([sum(word.strip().isdigit() for word in text) / options.length for text in texts])
            dist.all_reduce(mean := rewards.mean().to(device))
            if rank == 0:
                print(f"step {step}: {mean.item() / dist.get_world_size():.0%} of the tokens are numbers", flush=True)
            if step == options.steps:
                break

            # With one update for each rollout, GRPO's ratio of probabilities is 1, and needs no clipping.
            tokens = torch.tensor(rows, device=device)
            advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).to(device)
            with torch.no_grad():
                theirs = log_probabilities(reference, tokens, options.length)
            ours = log_probabilities(policy, tokens, options.length)
            distance = (theirs - ours).exp() - (theirs - ours) - 1
            (options.beta * distance - advantages[:, None] * ours).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    if options.check and rank == 0:
        print(f"the copy equalled the masters in bf16 after each of {options.steps} steps")


if __name__ == "__main__":
    main()
