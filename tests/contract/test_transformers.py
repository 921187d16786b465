"""Real models, unchanged. transformers is imported on the ranks only, since it takes seconds."""

import copy
import functools

import pytest
import torch
from support.compare import same_everywhere
from support.models import adamw, prepared, sgd, train
from support.oracle import ShardedRun
from support.paths import DEVICE

import zeroshard

pytestmark = pytest.mark.ranks(2, seconds=150)

WORDS = 31
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": WORDS, "max_position_embeddings": 24, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": None}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0, "num_decoder_layers": 2, "dropout_rate": 0.0}
BART = {"vocab_size": WORDS, "d_model": 16, "max_position_embeddings": 24}
BART |= {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 24))}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": WORDS, "n_positions": 24}),
    "llama": ("LlamaForCausalLM", DECODER),
    "mamba": ("MambaForCausalLM", {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "bert": ("BertForMaskedLM", TEXT),
    "albert": ("AlbertForMaskedLM", TEXT | {"embedding_size": 8}),
    "deberta": ("DebertaV2ForMaskedLM", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "t5": ("T5ForConditionalGeneration", T5),
    "bart": ("BartForConditionalGeneration", BART),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4, "output_router_logits": True}),
    "switch": (
        "SwitchTransformersForConditionalGeneration",
        T5
        | {
            "router_jitter_noise": 0.0,
            "num_experts": 6,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
    ),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 8, "patch_size": 4}),
    "convnext": ("ConvNextForImageClassification", {"hidden_sizes": [6], "depths": [1], "num_stages": 1}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}),
}
FP32 = [{"stage": 3}]
BF16 = [{"stage": 3, "precision": "bf16", "units": None}]


def build(name):
    import transformers

    cls, settings = MODELS[name]
    cls = getattr(transformers, cls)
    return cls(cls.config_class(**settings)).train()


def loss(run, model):
    if model.main_input_name == "pixel_values":
        return model(pixel_values=run.randn(4, 3, 8, 8), labels=run.tokens(2, 4)).loss
    return model(input_ids=run.tokens(WORDS, 2, 5), labels=run.tokens(WORDS, 2, 5)).loss


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    def loop(run):
        return train(run, *prepared(run, build(name), functools.partial(sgd, lr=0.01)), loss, steps=2)

    same_everywhere(loop, FP32 + BF16, narrow=0.08)


@pytest.mark.parametrize("name", ["t5", "mixtral"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(name, reentrant):
    def loop(run):
        model, optimizer = prepared(run, build(name), functools.partial(adamw, lr=0.003))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return train(run, model, optimizer, loss, steps=2)

    same_everywhere(loop, FP32 + BF16, narrow=0.08)


@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral"])
def test_generate_with_lengths_that_differ_between_ranks(name):
    def loop(run):
        model, optimizer = prepared(run, build(name))
        train(run, model, optimizer, loss, steps=1)
        model.config.output_router_logits = False
        settings = {"num_beams": 1 + run.rank, "max_new_tokens": 2 + 2 * run.rank, "pad_token_id": 0}
        output = model.eval().generate(
            run.tokens(WORDS, 1, 3), output_logits=True, return_dict_in_generate=True, **settings
        )
        train(run, model.train(), optimizer, loss, steps=1)
        return output.logits[0], None if narrow else output.sequences

    for narrow in (False, True):
        same_everywhere(loop, BF16 if narrow else FP32, narrow=0.08)


@pytest.mark.parametrize("variant", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_lora_on_a_checkpointed_base(variant, tmp_path):
    import peft

    def loop(run):
        base = build("llama")
        base.gradient_checkpointing_enable()
        targets = ["q_proj", "down_proj", "embed_tokens"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **variant)
        model, optimizer = prepared(run, peft.get_peft_model(base, config), functools.partial(sgd, lr=0.01))
        tokens = run.tokens(WORDS, 1, 4)
        with torch.no_grad(), model.disable_adapter():
            reference = model(input_ids=tokens).logits
        losses = train(run, model, optimizer, loss, steps=2)
        model.save_pretrained(folder := tmp_path / str(run.rank))
        merged = copy.deepcopy(model).merge_and_unload()
        model.merge_adapter()
        logits = model(input_ids=tokens).logits, merged(input_ids=tokens).logits
        model.unmerge_adapter()
        return reference, losses, logits, peft.load_peft_weights(str(folder), device="cpu")

    same_everywhere(loop, FP32 + BF16, narrow=0.08)


def test_lora_on_a_base_loaded_in_bf16():
    import peft

    def loop(run):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(build("llama").bfloat16(), config)
        return train(run, *prepared(run, model, functools.partial(sgd, lr=0.01)), loss, steps=2)

    same_everywhere(loop, FP32 + BF16, narrow=0.08)


@pytest.mark.parametrize(("name", "precision"), [("gpt2", "bf16"), ("bert", "fp32"), ("mixtral", "fp32")])
def test_save_pretrained_on_the_first_rank_alone(name, precision, tmp_path):
    run = ShardedRun(stage=3, precision=precision)
    model, optimizer = prepared(run, build(name))
    train(run, model, optimizer, loss, steps=1)
    if run.rank == 0:
        model.save_pretrained(tmp_path)
    torch.distributed.barrier()
    loaded = type(model).from_pretrained(tmp_path).to(run.device)
    zeroshard.release(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_resizing_embeddings_says_to_do_it_before_prepare():
    model, _ = zeroshard.prepare(build("llama"), stage=3, device=DEVICE)
    with pytest.raises(zeroshard.ZeroshardError, match=r"embed_tokens\.weight .* before prepare"):
        model.resize_token_embeddings(WORDS + 3, mean_resizing=False)
