"""Each example, run small, leaves the weights that the same script does in plain PyTorch."""

import contextlib
import io
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.launching import launch

import zeroshard

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, arguments):
    """The final weights, and what this rank printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        model = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](arguments.split())
    return dict(model.state_dict()), printed.getvalue()


def run_plain(name, arguments):
    def average(param):
        dist.all_reduce(param.grad.div_(dist.get_world_size()))

    def prepare(model, optimizer, **options):
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(average)
        optimizer.backward = torch.Tensor.backward
        return model, optimizer

    def scaler(**settings):
        return torch.amp.GradScaler("cpu", **settings)

    with mock.patch.multiple(zeroshard, prepare=prepare, DynamicGradScaler=scaler):
        return run(name, arguments)


def assert_same_training(name, arguments, error):
    """The error is relative to how far training moved the weights."""
    start, plain = (run_plain(name, each)[0] for each in (f"{arguments} --steps 0", arguments))
    sharded, printed = run(name, arguments)
    start, plain, sharded = (
        torch.cat([value.flatten() for key, value in state.items() if key.endswith(("weight", "bias"))])
        for state in (start, plain, sharded)
    )
    assert (sharded - plain).norm() < error * (plain - start).norm()
    return printed


def tiny_encoder(folder, family, words=0):
    import transformers

    if dist.get_rank() == 0:
        letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"]
        vocabulary = {word: at for at, word in enumerate(["[CLS]", "[PAD]", "[UNK]", "[SEP]", "[MASK]", *letters])}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(family, vocab_size=words or len(vocabulary), **sizes)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    dist.barrier()
    return f"--model {folder} --held-out 16 --length 64 --batch 2 --lr 1e-3"


@pytest.mark.ranks(2, seconds=150)
@pytest.mark.parametrize(("family", "stage"), [("bert", 2), ("albert", 3), ("roberta", 1)])
def test_cloze(family, stage, tmp_path):
    import transformers

    arguments = f"{tiny_encoder(tmp_path, family)} --stage {stage} --steps 2 --out {tmp_path}/best"
    printed = assert_same_training("cloze", arguments, 0.01)
    if dist.get_rank() == 0:
        assert "step 2: loss" in printed
        best = transformers.AutoModelForMultipleChoice.from_pretrained(tmp_path / "best", output_loading_info=True)
        assert not best[1]["missing_keys"]


@pytest.mark.ranks(2, fresh=True, seconds=150)
@pytest.mark.long
def test_sharding_lets_cloze_fit_a_larger_batch(tmp_path):
    arguments = f"{tiny_encoder(tmp_path, 'bert', 40_000)} --steps 0 --accumulate 1 --memory-cap 80 --max-batch 48"
    _, printed = run("cloze", arguments)
    if dist.get_rank() == 0:
        plain, sharded = map(int, re.search(r"(\d+) with DDP, (\d+) at stage", printed).groups())
        assert 0 < plain <= sharded and plain < 48, printed


@pytest.mark.ranks(2, seconds=150)
@pytest.mark.parametrize("model", ["mlp --width 48 --stage 3", "resnet50 --width 2 --image-size 33 --batch 4"])
def test_ddp_fp16(model):
    # With a hysteresis of 1, overflows move the scale as they do GradScaler's.
    scaler = zeroshard.DynamicGradScaler
    with mock.patch.object(zeroshard, "DynamicGradScaler", lambda **settings: scaler(hysteresis=1, **settings)):
        assert_same_training("ddp_fp16", f"--steps 4 --model {model}", 0.01)


@pytest.mark.ranks(2, seconds=150)
def test_lenet_learns_digits():
    _, printed = run("lenet", "--precision fp32 --steps 90")
    assert dist.get_rank() or float(printed.split()[-1]) > 0.7


@pytest.mark.ranks(2, seconds=150)
def test_lenet_in_bf16_on_files_of_cifar10s_format(tmp_path):
    for name in ("data_batch_1", "test_batch") if dist.get_rank() == 0 else ():
        rows = torch.randint(256, (8, 3073), dtype=torch.uint8)
        rows[:, 0] %= 10
        rows.numpy().tofile(tmp_path / f"{name}.bin")
    dist.barrier()
    assert_same_training("lenet", f"--cifar10 {tmp_path} --steps 3 --batch 4", 0.15)


@pytest.mark.ranks(2, seconds=150)
def test_qlora(tmp_path):
    import safetensors.torch
    import transformers

    tiny_encoder(tmp_path, "bert")  # for its tokenizer
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 57}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    dist.barrier()
    state, printed = run("qlora", f"--model {tmp_path} --steps 2 --out {tmp_path}/adapters")
    if dist.get_rank() == 0:
        assert "step 2: loss" in printed
        for name, saved in safetensors.torch.load_file(tmp_path / "adapters/adapter_model.safetensors").items():
            assert saved.any() and torch.equal(saved, state[name.replace(".weight", ".default.weight")])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("arguments", ["--stage 2 --reentrant", "--stage 3 --reentrant", "--stage 3"])
def test_reused_layers(arguments):
    assert_same_training("reused_layers", f"{arguments} --steps 3", 1e-3)


@pytest.mark.ranks(4, seconds=150)
@pytest.mark.long
def test_llama_2d(tmp_path):
    import transformers

    run("llama_2d", f"--steps 3 --out {tmp_path}")
    example = runpy.run_path(str(EXAMPLES / "llama_2d.py"))
    plain = example["build"]()
    example["train"](plain, torch.optim.AdamW(plain.parameters(), lr=3e-3), steps=3)
    exported = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(exported.state_dict(), plain.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.long
def test_grpos_inference_copy_equals_the_masters_in_bf16_after_each_of_50_steps(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "it", "was", "in", "is", "to", "1", "2", "3"]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=len(words), n_embd=16, n_layer=2, n_head=2, bos_token_id=2, eos_token_id=3
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    arguments = "--model", str(tmp_path), "--length", "4", "--lr", "1e-2", "--check"
    printed = launch(str(EXAMPLES / "grpo.py"), *arguments, folder=tmp_path)
    shares = [int(share) for share in re.findall(r"(\d+)% of the tokens", printed)]
    assert "after each of 50 steps" in printed and sum(shares[-5:]) > 2 * sum(shares[:3]) * 5 / 3, printed
