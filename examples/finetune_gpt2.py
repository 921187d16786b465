"""Fine-tune a pretrained GPT-2 on a text file, with transformers' Trainer.

    pip install ".[transformers]"
    zeroshard launch --ranks 2 examples/finetune_gpt2.py --text book.txt

Without --text it learns from Python's own reference manual, which comes with the interpreter.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, default_data_collator

import zeroshard
from zeroshard.integrations.transformers import Trainer, TrainingArguments


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--output", default="gpt2-finetuned")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4, help="a rank")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--eval-samples", type=int, default=32)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --output")
    return parser.parse_args()


def samples(text: str, tokenizer, length: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def main() -> None:
    options = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(dict.fromkeys(topics.values()))
    data = samples(text, tokenizer, options.length)
    if len(data) <= options.eval_samples:
        raise SystemExit(f"The text gives only {len(data)} samples. Lower --eval-samples or --length.")

    args = TrainingArguments(
        output_dir=options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=1e-4,
        logging_steps=max(options.steps // 10, 1),
        save_steps=100,
        save_total_limit=1,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(options.model),
        args,
        data_collator=default_data_collator,
        train_dataset=data[options.eval_samples :],
        eval_dataset=data[: options.eval_samples],
        processing_class=tokenizer,
        zero=zeroshard.Config(stage=options.stage, precision=options.precision),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=options.resume)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()

    if trainer.is_world_process_zero():
        print(zeroshard.memory_report(trainer.model))
        print(f"Held-out perplexity: {math.exp(before):.2f} before, {math.exp(after):.2f} after.")
        print(f"Open the result with AutoModelForCausalLM.from_pretrained({options.output!r}).")


if __name__ == "__main__":
    main()
