"""Liger's patched models and its fused loss, whose kernels take weights by address, in Triton's interpreter."""

import os
import warnings
from importlib.util import find_spec

import pytest
from support.models import prepared, train
from support.oracle import matches_oracle

pytestmark = [
    pytest.mark.ranks(2, seconds=150),
    pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET") or not find_spec("liger_kernel"), reason="see Makefile"),
]


def llama(tied):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=30, tie_word_embeddings=tied, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(("tied", "where"), [(False, "patched"), (True, "patched"), (False, "after forward")])
def test_it_trains_at_stage_3_as_the_unpatched_model_does_unsharded(tied, where):
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, apply_liger_kernel_to_llama

    rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)  # the interpreter lacks CUDA's own

    def loss(run, model):
        tokens = run.tokens(30, 1, 5)
        if where == "patched" or not run.sharded:
            outputs = model(input_ids=tokens, labels=tokens)
            assert (outputs.logits is None) == run.sharded
            return outputs.loss
        hidden = model.model(input_ids=tokens).last_hidden_state
        return LigerFusedLinearCrossEntropyLoss()(model.lm_head.weight, hidden[0, :-1], tokens[0, 1:])

    def loop(run):
        model = llama(tied)
        if run.sharded:  # Its RoPE would patch every Llama. Its SwiGLU takes no weight, and fails in the interpreter.
            apply_liger_kernel_to_llama(model=model, rope=False, swiglu=False)
        return train(run, *prepared(run, model), loss)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*gathers the whole")
        matches_oracle(loop, 1e-4, stage=3)  # its kernels round otherwise than torch's
