"""Train a tiny Llama with the stock Trainer and a DeepSpeed file, and generate. Write what each rank saw to a file.

Its arguments are the DeepSpeed file and, to resume, a checkpoint.
"""

import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import zeroshard

deepspeed_file, *checkpoint = sys.argv[1:]
torch.backends.cuda.enable_cudnn_sdp(False)  # the null runtime has no cuDNN
seen = {"steps": [], "generated": []}


class Observer(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, optimizer, lr_scheduler, **others):
        seen["at the start"] = {"has moments": len(optimizer.state) > 0, "scheduler's step": lr_scheduler.last_epoch}

    def on_step_end(self, args, state, control, **others):
        seen["steps"].append(state.global_step)


class Enough(Exception):
    pass


def after_three_tokens(tokens, scores):
    seen["generated"].append([*tokens.shape, str(tokens.device)])
    if len(seen["generated"]) == 3:
        raise Enough
    return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)


settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
args = transformers.TrainingArguments("out", **settings, bf16=True, deepspeed=deepspeed_file, disable_tqdm=True)
sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes, num_attention_heads=2))
rows = torch.randint(3, 512, (64, 16), generator=torch.Generator().manual_seed(1))
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[Observer()])
trainer.train(*checkpoint)
trainer.save_model()

# The host reads zeros from the device, so `generate` never learns that it has finished, and only an exception ends it.
with contextlib.suppress(Enough):
    model.generate(
        rows[:2, :5].to(args.device), max_new_tokens=3, stopping_criteria=[after_three_tokens], synced_gpus=False
    )

report = zeroshard.memory_report(model)
seen |= {
    "backend": dist.get_backend(),
    "devices": sorted({str(param.device) for param in model.parameters()}),
    "parameters": sum(param.numel() for param in model.parameters()),
    "stage": report.stage,
    "bytes": report.bytes,
}
Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(seen))
