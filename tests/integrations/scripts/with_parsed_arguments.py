"""Trainer with its arguments from the command line, as transformers' examples have them."""

import torch
import transformers

(args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
rows = torch.randint(1, 13, (16, 8), generator=torch.Generator().manual_seed(1))
torch.manual_seed(0)
sizes = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
trainer = transformers.Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train()
trainer.save_model()
