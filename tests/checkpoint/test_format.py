"""The format on disk: version 1 stays readable, and no manifest gets past the reader with anything but an error."""

import collections
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.checkpoints import assert_same, rank_files, refused
from support.paths import DEVICE
from torch import nn

import zeroshard
from zeroshard.checkpoint import manifest, tree
from zeroshard.checkpoint.exporting import export_checkpoint
from zeroshard.checkpoint.reader import Reader, verify
from zeroshard.cli.main import main

# Saved on two ranks, after one step of SGD(lr=0.5, momentum=0.5) with every gradient 2, from weights that counted
# up from 1. Each rank's running mean is its rank.
VERSION_1 = Path(__file__).parent / "version-1"
WEIGHT = torch.arange(15.0).view(3, 5)
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


@pytest.mark.ranks(1, 2)
def test_version_1_loads():
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    model, optimizer = zeroshard.prepare(
        model, torch.optim.SGD(model.parameters()), stage=3, precision="fp16", device=DEVICE
    )

    extra = zeroshard.load(VERSION_1, model, optimizer)

    assert_same(extra, {"milestones": collections.Counter({3: 2}), (1, 2): torch.tensor([7])})
    assert_same(model.state_dict()["0.weight"], WEIGHT)
    assert_same(model[1].running_mean, torch.full([3], float(torch.distributed.get_rank())))
    assert_same(optimizer.state_dict()["state"][0], {"momentum_buffer": torch.full([3, 5], 2.0)})
    assert (optimizer.param_groups[0]["lr"], optimizer.loss_scale) == (0.5, 8)


@pytest.mark.ranks(1, 3)
def test_version_2_loads():
    """It was saved on two ranks after one step, with compact_state. Its `extra` has the state dicts of that moment."""
    model = torch.nn.Linear(9, 8).to(DEVICE)
    model, optimizer = zeroshard.prepare(model, torch.optim.AdamW(model.parameters()), stage=3, compact_state=True)
    expected = zeroshard.load(VERSION_1.with_name("version-2"), model, optimizer, random_state=False)
    seen = [dict(model.state_dict()), optimizer.state_dict()["state"]]
    torch.testing.assert_close(seen, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.ranks(1, 3)
def test_version_4_loads():
    """It was saved on two ranks without the frozen weight, after a step that made the bias -1 from 0."""
    model = torch.nn.Linear(5, 3).to(DEVICE)
    model.weight.requires_grad_(False).copy_(WEIGHT)
    model, optimizer = zeroshard.prepare(model, torch.optim.SGD([model.bias]), stage=3)

    zeroshard.load(VERSION_1.with_name("version-4"), model, optimizer, random_state=False)

    assert_same(dict(model.state_dict()), {"weight": WEIGHT, "bias": torch.full([3], -1.0)})
    assert_same(optimizer.state_dict()["state"][0], {"momentum_buffer": torch.full([3], 2.0)})


def test_the_safetensors_library_reads_the_shards():
    first, second = map(load_file, rank_files(VERSION_1))

    assert_same(first["model/0.weight"], WEIGHT.flatten())
    assert_same(second["optimizer/1.bias/momentum_buffer"], torch.full([3], 2.0))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "checkpoint")


def test_the_commands_say_what_they_found(folder, tmp_path, capsys):
    assert main(["verify", str(folder)]) == 0
    assert " ".join(capsys.readouterr().out.split()).endswith("ranks 2 parameters 24 optimizers SGD")
    assert main(["export", str(folder), str(tmp_path / "weights.safetensors"), "--dtype", "fp16"]) == 0
    assert_same(load_file(tmp_path / "weights.safetensors")["0.weight"], WEIGHT.half())
    assert main(["export", str(folder), str(tmp_path / "out"), "--part", "1"]) == 1

    rank_files(folder)[1].write_bytes(b"")
    for command in (["verify", str(folder)], ["export", str(folder), str(tmp_path / "out")]):
        capsys.readouterr()
        assert main(command) == 1
        assert "00001.safetensors is damaged" in capsys.readouterr().err
    assert not any((tmp_path / "out").glob("*"))


@seeded
@given(st.data())
def test_any_flipped_bit_in_any_file_is_found(folder, data):
    path = data.draw(st.sampled_from(sorted(folder.iterdir())))
    original = path.read_bytes()
    flipped = bytearray(original)
    flipped[data.draw(st.integers(0, len(original) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(flipped)
    try:
        with refused(path.name):
            verify(folder)
    finally:
        path.write_bytes(original)


def rewrite(folder, edit):
    """Edit the manifest and mend its checksum, so that only the reader's other checks stand in the way."""
    content = json.loads((VERSION_1 / manifest.NAME).read_text())
    del content["checksum"]
    edit(content)
    (folder / manifest.NAME).write_text(json.dumps(content | {"checksum": manifest.checksum_of(content)}, indent=1))


def weight(content):
    return content["parts"][0]["tensors"]["model/0.weight"]


def first_file(content):
    return content["parts"][0]["files"][0]


def claim_a_petabyte(content):
    first_file(content)["size"] = 2**51
    content["parts"][0]["optimizers"] = []
    content["parts"][0]["tensors"] = {
        key: entry for key, entry in content["parts"][0]["tensors"].items() if not entry["parameter"]
    }
    weight(content).update(shape=[2**24, 2**24], order=[1, 0], pieces=[[0, 0, 2**48]])


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda content: content.update(version=5), "version 5.*Upgrade zeroshard"),
        (lambda content: content.update(format="other"), "not a zeroshard manifest"),
        (lambda content: first_file(content).update(name="../outside.safetensors"), "no file of this save"),
        (lambda content: first_file(content).update(name=str(rank_files(VERSION_1)[0])), "no file of this save"),
        (lambda content: content.update(save="../../outside"), "no file of this save"),
        (lambda content: weight(content).update(shape=[2**40, 2**40]), "0.weight has an absurd shape"),
        (lambda content: weight(content).update(shape=[-3, -5]), "out of range"),
        (lambda content: weight(content).update(shape=[2**30, 1], pieces=[[0, 0, 2**30]]), "larger than the file"),
        (lambda content: weight(content)["pieces"].pop(), "pieces of model/0.weight do not make up"),
        (lambda content: weight(content).update(dtype="int32"), "does not hold model/0.weight"),
        (claim_a_petabyte, "where the manifest says"),
    ],
)
def test_a_manifest_that_lies_is_refused(folder, tmp_path, edit, complaint):
    rewrite(folder, edit)

    with refused(complaint):
        verify(folder)
    with refused(complaint):
        export_checkpoint(folder, tmp_path / "out")


@pytest.mark.parametrize("text", [b"", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b"9" * 10_000], ids=range(5))
def test_a_manifest_that_is_none_is_refused(folder, text):
    (folder / manifest.NAME).write_bytes(text)

    with refused(r"zeroshard\.json is damaged"):
        verify(folder)


@pytest.mark.parametrize(("size", "complaint"), [(9 << 20, "byte for byte"), (257 << 20, "256 MiB at most")])
def test_a_bloated_manifest_is_refused_without_being_parsed(folder, size, complaint):
    os.truncate(folder / manifest.NAME, size)

    with refused(complaint), mock.patch.object(manifest, "parse", side_effect=AssertionError):
        verify(folder)


def test_a_long_manifest_that_is_intact_opens():
    with mock.patch.object(manifest, "_LONGEST_UNCHECKED", 100):
        assert manifest.read(VERSION_1)["version"] == 1


def places(value):
    """Every (container, key) within some JSON."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


WORDS = st.sampled_from(
    [
        "tensor",
        "dict",
        "sparse",
        "Size",
        "deque",
        "defaultdict",
        "ndarray",
        "bytes",
        "float32",
        "model/0.bias",
        "0.bias",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 16) | st.integers() | st.floats() | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)


@seeded
@given(st.data())
def test_an_edited_manifest_is_refused_or_gives_the_stored_values(folder, data):
    def edit(content):
        candidates = list(places(content))
        container, key = candidates[data.draw(st.integers(0, len(candidates) - 1))]
        if data.draw(st.booleans()):
            container[key] = data.draw(JSON)
        else:
            del container[key]

    rewrite(folder, edit)
    try:
        verify(folder)
        with Reader(folder, manifest.read(folder)["parts"][0]) as reader:
            for optimizer in reader.part["optimizers"]:
                reader.shared(list(optimizer["state"].values()))
            assert_same(reader.whole(reader.tensors["model/0.weight"]), WEIGHT)
    except zeroshard.ZeroshardError as error:
        assert str(folder) in str(error)


@seeded
@given(JSON)
def test_any_json_decodes_or_is_refused(value):
    with Reader(VERSION_1, manifest.read(VERSION_1)["parts"][0]) as reader:
        try:
            reader.shared(value)
        except zeroshard.ZeroshardError as error:
            assert manifest.NAME in str(error)


KEYS = st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3) | st.tuples(st.booleans(), WORDS)
VALUES = st.recursive(
    KEYS | st.floats() | st.complex_numbers(),
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple)),
        *(st.dictionaries(KEYS | WORDS, inner, max_size=3).map(kind) for kind in (dict, collections.OrderedDict)),
        st.lists(KEYS, max_size=4).map(collections.Counter),
    ),
    max_leaves=8,
)


@seeded
@given(VALUES)
def test_values_survive_strict_json(value):
    text = json.dumps(tree.encode(value, ("extra",), put=None), allow_nan=False)

    assert_same(tree.decode(json.loads(text), get=None), value)


@pytest.mark.ranks(1)
def test_a_parameter_with_a_colon_in_its_name_is_exported(tmp_path):
    model, _ = zeroshard.prepare(nn.ModuleDict({"task:a": nn.Linear(2, 3)}).to(DEVICE))
    zeroshard.save(tmp_path, model)
    export_checkpoint(tmp_path, tmp_path / "weights.safetensors")
    assert load_file(tmp_path / "weights.safetensors").keys() == model.state_dict().keys()
