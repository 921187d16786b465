"""Training with stock libraries, as their manuals show it. It knows nothing of zeroshard.

Each case that is named trains a tiny model, and leaves what it saved in a folder of its name.
"""

import sys
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<eos>", "<unk>", "the", "a", "cat", "dog", "bird", "sees", "likes", "red", "big", "and"]
ARGUMENTS = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.02,
    "adam_epsilon": 0.01,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_steps": 2,
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
}


def make_models(folder):
    """A causal and a masked language model, with one tokenizer."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}
    torch.manual_seed(0)
    models = {
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)),
        "bert": transformers.BertModel(transformers.BertConfig(**sizes)),
    }
    for name, model in models.items():
        model.save_pretrained(Path(folder, name))
        tokenizer.save_pretrained(Path(folder, name))


def sentences(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, len(WORDS), (3 + row % 4,), generator=generator) for row in range(32)]
    return [" " + " ".join(WORDS[word] for word in row) for row in rows]


def finish(trainer, name):
    trainer.train()
    trainer.save_model(f"{name}/final")
    trainer.save_state()


def adapters(name):
    torch.manual_seed(0)
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if "lora" in name else None


def sft(name):
    import trl

    data = datasets.Dataset.from_dict({"text": sentences(0)})
    args = trl.SFTConfig(name, **ARGUMENTS, eval_strategy="steps", eval_steps=2)
    finish(trl.SFTTrainer(LLAMA, args, train_dataset=data, eval_dataset=data, peft_config=adapters(name)), name)


def dpo(name):
    import trl

    data = datasets.Dataset.from_dict({"prompt": sentences(0), "chosen": sentences(1), "rejected": sentences(2)})
    args = trl.DPOConfig(name, **ARGUMENTS)
    finish(trl.DPOTrainer(LLAMA, args=args, train_dataset=data, peft_config=adapters(name)), name)


def cats(completions, **_):
    return [text.count("cat") + 0.1 * len(text) for text in completions]


def grpo(name):
    import trl

    data = datasets.Dataset.from_dict({"prompt": sentences(0)})
    args = trl.GRPOConfig(name, **ARGUMENTS, num_generations=2, max_completion_length=6, beta=0.1)
    finish(trl.GRPOTrainer(LLAMA, cats, args, train_dataset=data, peft_config=adapters(name)), name)


def embeddings(name):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    args = st.SentenceTransformerTrainingArguments(name, **ARGUMENTS)
    model = st.SentenceTransformer(BERT, device="cpu")
    data = datasets.Dataset.from_dict({"anchor": sentences(0), "positive": sentences(1)})
    loss = losses.MultipleNegativesRankingLoss(model)
    finish(st.SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss), name)


def diffusion(name):
    """With a frozen text encoder, a moving average, and the hooks and guards of diffusers' examples."""
    import accelerate
    import diffusers
    from diffusers.training_utils import EMAModel

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerate.utils.set_seed(0)
    encoder = transformers.AutoModel.from_pretrained(BERT).requires_grad_(False)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
    unet = diffusers.UNet2DConditionModel(
        sample_size=4, in_channels=2, out_channels=2, **blocks, **sizes, cross_attention_dim=16
    )
    average = EMAModel(unet.parameters(), 0.5, model_cls=type(unet), model_config=unet.config)

    def save_hook(models, weights, folder):
        if accelerator.is_main_process:
            average.save_pretrained(Path(folder, "average"))
            for model in models:
                accelerator.unwrap_model(model).save_pretrained(Path(folder, "unet"))
                weights.pop()

    def load_hook(models, folder):
        average.load_state_dict(
            EMAModel.from_pretrained(Path(folder, "average"), diffusers.UNet2DConditionModel).state_dict()
        )
        while models:
            saved = diffusers.UNet2DConditionModel.from_pretrained(folder, subfolder="unet")
            accelerator.unwrap_model(models.pop()).load_state_dict(saved.state_dict())

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    images = torch.utils.data.TensorDataset(torch.randn(24, 2, 4, 4), torch.randint(len(WORDS), (24, 3)))
    optimizer = torch.optim.AdamW(unet.parameters(), 0.02, eps=0.01)
    unet, optimizer, loader = accelerator.prepare(unet, optimizer, torch.utils.data.DataLoader(images, 2))
    encoder.to(accelerator.device, dtype=torch.float32)
    schedule = diffusers.DDPMScheduler()

    def epoch():
        for clean, words in loader:
            with accelerator.accumulate(unet):
                noise, times = torch.randn_like(clean), torch.randint(1000, (len(clean),))
                guess = unet(schedule.add_noise(clean, noise, times), times, encoder(words)[0]).sample
                accelerator.backward(torch.nn.functional.mse_loss(guess, noise))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(unet.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.step(unet.parameters())

    epoch()
    if accelerator.distributed_type == accelerate.DistributedType.DEEPSPEED or accelerator.is_main_process:
        accelerator.save_state(f"{name}/checkpoint")
    if accelerator.is_main_process:
        average.store(unet.parameters())
        average.copy_to(unet.parameters())
        accelerator.unwrap_model(unet).save_pretrained(f"{name}/final/validated")
        average.restore(unet.parameters())
    epoch()
    accelerator.wait_for_everyone()
    accelerator.load_state(f"{name}/checkpoint")
    torch.manual_seed(1)
    epoch()
    if accelerator.is_main_process:
        transformers.AutoModel.from_pretrained(BERT)  # as a validation pipeline is loaded
        accelerator.unwrap_model(unet).save_pretrained(f"{name}/final/unet")
        average.copy_to(unet.parameters())
        accelerator.unwrap_model(unet).save_pretrained(f"{name}/final/average")
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    models, *cases = sys.argv[1:]
    LLAMA, BERT = f"{models}/llama", f"{models}/bert"
    for case in cases:
        globals()[case.partition("-")[0]](case)
