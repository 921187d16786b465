"""Files as people save them, and files meant to hurt."""

import contextlib
import os
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zeroshard import Config, ZeroshardError

JSON = """{
  "zero_optimization": {
    "stage": 3,
    "offload_optimizer": {"device": "nvme", "nvme_path": "/scratch//a#b"}
  },
  "bf16": {"enabled": true},
  "gradient_clipping": 0.5
}
"""
YAML = """distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  gradient_clipping: 0.5
  offload_optimizer_device: nvme
  offload_optimizer_nvme_path: /scratch//a#b
"""
EXPECTED = Config(stage=3, precision="bf16", max_grad_norm=0.5, offload_optimizer="disk", offload_dir="/scratch//a#b")

EITHER = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "code page": lambda text: f"# réglages\n{text}".encode("cp1252"),
    "code fence": lambda text: f"```json\n{text}```\n",
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace("  ", "\t"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "comments": lambda text: text.replace("\n", ' # it\'s a "note"\n'),
    "upper case": lambda text: text.upper().replace("/SCRATCH//A#B", "/scratch//a#b"),
    "numbers as strings": lambda text: text.replace(" 3", ' "3"').replace("0.5", '" 5e-1"'),
    "whole float": lambda text: text.replace(" 3", " 3.0"),
}
JSON_ONLY = {
    "slash comments": lambda text: "/* {\n */" + text.replace("\n", "// it's\n"),
    "trailing commas": lambda text: text.replace("0.5", "0.5,").replace("true", "true,"),
    "missing commas": lambda text: text.replace(",\n", "\n"),
    "python": lambda text: text.replace('"', "'").replace("true", "True"),
    "curly quotes": lambda text: text.replace('"stage"', "\u201cstage\u201d"),
    "bare keys": lambda text: text.replace('"stage": ', "stage:"),
    "one line": lambda text: "".join(text.split()),
    "comment keys": lambda text: text.replace("{", '{"_comment": "a", "_comment": "b",'),
}


@pytest.mark.parametrize("text", [JSON, YAML], ids=["json", "yaml"])
@pytest.mark.parametrize("change", EITHER)
def test_the_way_a_file_is_saved_changes_nothing(write, text, change):
    assert Config.from_file(write(EITHER[change](text))) == EXPECTED


@pytest.mark.parametrize("change", JSON_ONLY)
def test_loose_json_reads_as_strict_json(write, change):
    assert Config.from_file(write(JSON_ONLY[change](JSON))) == EXPECTED


def test_content_decides_the_kind_not_the_extension(write):
    assert Config.from_file(write(JSON, "a.yaml")) == Config.from_file(write(YAML, "b.json")) == EXPECTED
    assert Config.from_file(write({"distributed_type": "FSDP"})).stage == 3
    assert Config.from_file(write("zero_optimization:\n  stage: 1")).stage == 1


def test_yaml_anchors_and_merges_work(write):
    text = "_base: &base {zero_stage: 1, gradient_clipping: 2}\ndeepspeed_config:\n  <<: *base\n  zero_stage: 3\n"
    assert Config.from_file(write(text)) == Config(stage=3, max_grad_norm=2.0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSON.replace('"stage": 3,', '"stage": 3,\n"Stage": 2,'), r"line 4: `zero_optimization.stage`.* from line 3"),
        (YAML + "mixed_precision: fp16", "line 8: `mixed_precision` is repeated from line 2"),
        (JSON.replace("0.5", '"0,5"'), "line 7.*must be a number"),
        (JSON.replace('"stage"', '"stage'), "line 3"),
        (JSON + JSON, "line 9"),
        (JSON[:-3], "line 7: not JSON or YAML"),
        (YAML + "---\n" + YAML, "line 9: a second document"),
        (YAML + "\x07", "line 8: a control character"),
        (YAML.replace("a#b", "é").encode("cp1252"), "line 7.*UTF-8"),
        (YAML.replace("  gradient", "\tgradient"), "line 5.*tabs and spaces"),
        ("", "holds no keys"),
        ("[1, 2]", "holds no keys"),
        ({"hidden_size": 768}, "neither a DeepSpeed nor an Accelerate"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_unclear_file_is_refused_with_its_line(write, content, message):
    with pytest.raises(ZeroshardError, match=message):
        Config.from_file(write(content))


def bomb(template):
    return "a0: &a0 {x: y}\n" + "".join(f"a{n}: &a{n} {template.replace('@', f'*a{n - 1}')}\n" for n in range(1, 9))


HOSTILE = {
    "large": (JSON + " " * 2_000_000, "larger than 1 MB"),
    "deep json": ('{"a":' * 150_000, "nested"),
    "deep yaml": ("a: " + "[" * 500_000, "nested"),
    "wide json": ('{"a": [' + "1," * 400_000 + "]}", "10000 values"),
    "wide yaml": ("- 1\n" * 200_000, "10000 values"),
    "alias bomb": (bomb("[@,@,@,@,@,@,@,@,@]"), "aliases"),
    "merge bomb": (bomb("{<<: [@,@,@,@,@,@,@,@,@]}"), "aliases"),
    "long alias": (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]", "aliases"),
    "alias cycle": ("deepspeed_config: &a\n  again: *a", "cycle"),
    "file cycle": ("deepspeed_config:\n  deepspeed_config_file: config", "cycle"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_refused_quickly(write, name):
    content, message = HOSTILE[name]
    path, start = write(content), time.process_time()
    with pytest.raises(ZeroshardError, match=message):
        Config.from_file(path)
    assert time.process_time() - start < 3


def test_a_yaml_tag_runs_nothing(write, tmp_path):
    with pytest.raises(ZeroshardError, match="num_processes"):
        Config.from_file(write(f"num_processes: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]"))
    assert not (tmp_path / "made").exists()


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [(tmp_path, "regular"), (tmp_path / "pipe", "regular"), (tmp_path / "absent", "No such")]:
        with pytest.raises(ZeroshardError, match=message):
            Config.from_file(path)


@settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    st.sampled_from([JSON, YAML]),
    st.integers(0, len(JSON)),
    st.integers(0, 12),
    st.sampled_from([*"{}[]:,\"'\\&*!#\n\0²", "auto", "null", "1e999", "nan", "-1", "\\U99999999", "[1]", ""]),
)
def test_a_damaged_file_loads_or_raises_our_error(write, text, start, length, insert):
    with contextlib.suppress(ZeroshardError):
        assert Config.from_file(write(text[:start] + insert + text[start + length :])).stage in (0, 1, 2, 3)
