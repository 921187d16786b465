"""Build full-size transformers models. On the null runtime their memory is never touched, so they cost little."""

from unittest import mock

import torch
import transformers

# transformers imports a model's code at its first use. Here that happens once, before record.py forks. It is kept from
# importing torchao, which starts CUDA: no fork could then use it.
with mock.patch("transformers.utils.is_torchao_available", return_value=False):
    from transformers import LlamaForCausalLM, Qwen3ForCausalLM, masking_utils  # noqa: F401

_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
CONFIGS = {
    "llama8b": transformers.LlamaConfig(**_LLAMA, num_hidden_layers=32),
    # The same with 8 blocks of its 32, so that fp32 AdamW fits on one GPU.
    "llama3b": transformers.LlamaConfig(**_LLAMA, num_hidden_layers=8),
    "llama70b": transformers.LlamaConfig(
        **_LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}, num_hidden_layers=80
    ),
    "qwen0.6b": transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        head_dim=128,
        num_attention_heads=16,
        num_key_value_heads=8,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
}


def build(name, device="cuda", **changes):
    """Build a model in fp32. `name` is a key of CONFIGS, or a folder with a transformers config.json."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # the null runtime has no cuDNN
    # It reads positions from the device, where all are 0. It would find packed sequences, and make a dense mask.
    masking_utils.find_packed_sequence_indices = lambda positions: None
    config = CONFIGS[name] if name in CONFIGS else transformers.AutoConfig.from_pretrained(name, local_files_only=True)
    config.update({"use_cache": False} | changes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
