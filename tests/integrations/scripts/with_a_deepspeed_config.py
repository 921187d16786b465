"""Trainer and Accelerate with a DeepSpeed config. Each saves halfway, or goes on from the folder that is given."""

import sys

import accelerate
import torch
import transformers
from accelerate.utils import DummyOptim, DummyScheduler

earlier = next(iter(sys.argv[1:]), None)
rows = torch.randint(1, 13, (16, 8), generator=torch.Generator().manual_seed(1))
data = [{"input_ids": row, "labels": row} for row in rows]
config = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
config |= dict.fromkeys(("gradient_clipping", "train_micro_batch_size_per_gpu", "train_batch_size"), "auto")


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.02, "adam_epsilon": 0.01, "weight_decay": 0.1}
args = transformers.TrainingArguments("trainer", **settings, deepspeed=config, ddp_backend="gloo")
trainer = transformers.Trainer(llama(), args, train_dataset=data)
trainer.train(earlier and f"{earlier}/trainer/checkpoint-2")
trainer.save_model()

accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
config["gradient_clipping"] = 0
config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.02, "eps": 0.01, "torch_adam": True}}
config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 10}}
accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(config))
model = llama()
optimizer = DummyOptim(model.parameters())
loader = torch.utils.data.DataLoader(data, 4)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, DummyScheduler(optimizer))
if earlier:
    accelerator.load_state(f"{earlier}/state")
for epoch in range(1 if earlier else 0, 2):
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if epoch == 0:
        accelerator.save_state("state")
accelerator.save_model(model, "accelerate")
