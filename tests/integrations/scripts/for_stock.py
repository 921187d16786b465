"""A script for stock Trainer and Accelerate, which knows nothing of zeroshard. With a file, it asks for DeepSpeed."""

import sys

import accelerate
import torch
import transformers

pretrained, *deepspeed_file = sys.argv[1:]
rows = torch.randint(1, 29, (32, 8), generator=torch.Generator().manual_seed(1))
data = [{"input_ids": row, "labels": row} for row in rows]
kinds = []  # of a weight of each model, when it has been loaded


def load(**settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, **settings)
    kinds.append(type(model.get_input_embeddings().weight).__name__)
    return model


class OwnTrainer(transformers.Seq2SeqTrainer):
    def __init__(self, model, args):
        super().__init__(model, args, train_dataset=data)

    def compute_loss(self, model, inputs, **kwargs):
        return 2 * super().compute_loss(model, inputs, **kwargs)


settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd"}
settings |= {"learning_rate": 0.5, "disable_tqdm": True, "use_cpu": True, "deepspeed": next(iter(deepspeed_file), None)}
args = transformers.Seq2SeqTrainingArguments("trainer", **settings)
model = load()
torch.manual_seed(0)
model.resize_token_embeddings(31)
trainer = OwnTrainer(model, args)
trainer.train()
trainer.save_model()

plugin = accelerate.DeepSpeedPlugin(deepspeed_file[0]) if deepspeed_file else None
accelerator = accelerate.Accelerator(cpu=True, deepspeed_plugin=plugin)
if accelerator.state.deepspeed_plugin is not None:
    accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 4
model, teacher = load(), load().requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, 4))
for step, batch in enumerate(loader):
    output = model(**batch)
    accelerator.backward(output.loss + (output.logits - teacher(**batch).logits).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step == 0 and (
        accelerator.distributed_type == accelerate.DistributedType.DEEPSPEED or accelerator.is_main_process
    ):
        accelerator.save_state("state")
    if step == 2:
        accelerator.wait_for_everyone()
        accelerator.load_state("state")
kinds.append(type(teacher.get_input_embeddings().weight).__name__)
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained("accelerate")
    load()
    print("kinds:", *kinds)
accelerator.wait_for_everyone()
