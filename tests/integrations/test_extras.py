import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from zeroshard import ZeroshardError
from zeroshard.integrations import _extras

ROOT = Path(__file__).parents[2]


def import_afresh(monkeypatch, name):
    monkeypatch.delitem(sys.modules, f"zeroshard.integrations.{name}", raising=False)
    importlib.import_module(f"zeroshard.integrations.{name}")


def test_importing_zeroshard_imports_no_framework():
    code = "import sys, zeroshard, zeroshard.integrations; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120)
    assert not {"deepspeed", *_extras.VERSIONS} & {*modules.stdout.split()}


@pytest.mark.parametrize(
    ("extra", "absent"),
    [
        ("accelerate", "accelerate"),
        ("transformers", "transformers"),
        ("transformers", "accelerate"),
        ("lightning", "lightning.pytorch"),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, extra, absent):
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(ZeroshardError, match=re.escape(f'pip install ".[{extra}]"')) as caught:
        import_afresh(monkeypatch, extra)
    assert isinstance(caught.value, ImportError)


@pytest.mark.parametrize(
    ("extra", "module", "owner", "hook"),
    [
        ("accelerate", "accelerate", "Accelerator", "prepare_model"),
        ("transformers", "transformers", "Trainer", "_save_optimizer_and_scheduler"),
        ("lightning", "lightning.pytorch.strategies", "ParallelStrategy", "block_backward_sync"),
    ],
)
def test_a_version_whose_hook_has_moved_names_it_and_the_version_to_install(monkeypatch, extra, module, owner, hook):
    monkeypatch.delattr(getattr(importlib.import_module(module), owner), hook)
    with pytest.raises(ZeroshardError, match=rf'has no .*{hook}.* pip install "{extra}>={_extras.VERSIONS[extra][0]},'):
        import_afresh(monkeypatch, extra)


@pytest.mark.parametrize(("name", "version"), [("accelerate", "1.5.2"), ("transformers", "4.37.2")])
def test_a_version_that_is_too_old_gets_one_message(monkeypatch, name, version):
    monkeypatch.setattr(importlib.import_module(name), "__version__", version)
    with pytest.raises(
        ZeroshardError, match=rf"^zeroshard supports {name} \S+ to \S+, and this is {version}\. Install"
    ):
        import_afresh(monkeypatch, name)


@pytest.mark.parametrize("name", ["accelerate", "transformers", "lightning"])
def test_the_extra_and_the_manual_state_the_supported_versions(name):
    oldest, newest = _extras.VERSIONS[name]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"{name}>={oldest}" in extras[name]
    assert (
        f"{name} {' to '.join(dict.fromkeys([oldest, newest]))}" in (ROOT / "docs/reference/frameworks.md").read_text()
    )
