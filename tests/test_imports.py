"""The package's structure: which way imports point, and where torch's internals are touched."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import zeroshard

PACKAGE = Path(zeroshard.__file__).parent
FILES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
# Lowest first, as docs/architecture.md lists them. A module may import from its own layer and from those before it.
LAYERS = [
    {"errors", "states", "sizes", "layout", "randomness", "_compat", "_patches", "hardware", "streams", "scaler"}
    | {"forks", "signals", "stopping", "boxes"},
    {"config", "configfile", "estimate"},
    {"kernels"},
    {"memory"},
    {"comm"},
    {"tensor"},
    {"engine"},
    {"optim"},
    {"startup", "validation", "building", "preparing", "unsharding", "report", "step_reports", "checkpoint"}
    | {"cautions", "meshes", "autotp", "breakdowns"},
    {"__init__"},
    {"cli", "demo", "integrations", "__main__"},
]
LAYER_OF = {name: height for height, layer in enumerate(LAYERS) for name in layer}
# Private names of torch's objects that the package needs. Only the two modules below may use them.
PRIVATE_ATTRIBUTES = {
    *("_backward_hooks", "_post_accumulate_grad_hooks", "_version", "_make_subclass", "_schema", "_overloadname"),
    *("_register_state_dict_hook", "_register_load_state_dict_pre_hook", "_patch_step_function", "_opt_called"),
    *("_wrapped_by_lr_sched", "_indices", "_values", "_get_backend", "_local_tensor", "_spec"),
}
MAY_TOUCH_INTERNALS = {"_compat.py", "_patches.py"}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(dotted):
    return any(part.startswith("_") and not part.startswith(("__", "_foreach_")) for part in dotted.split("."))


def test_imports_point_one_way():
    upward = []
    for file, tree in FILES.items():
        height = LAYER_OF[file.partition("/")[0].removesuffix(".py")]
        for name in imported_names(tree):
            package, _, rest = name.partition(".")
            if package == "zeroshard" and LAYER_OF.get(rest.partition(".")[0], LAYER_OF["__init__"]) > height:
                upward.append(f"{file} imports {name}")
    assert upward == []


def test_private_names_of_torch_are_used_in_two_modules_only():
    uses = []
    for file, tree in FILES.items():
        if file in MAY_TOUCH_INTERNALS:
            continue
        uses += [(file, name) for name in imported_names(tree) if name.startswith("torch.") and is_private(name)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                dotted = ast.unparse(node)
                from_torch = dotted.startswith(("torch.", "nn.", "dist.")) and "(" not in dotted and is_private(dotted)
                if from_torch or (node.attr in PRIVATE_ATTRIBUTES and not dotted.startswith("self.")):
                    uses.append((file, dotted))
    assert uses == []


SNAPSHOT = """
import os, torch
from torch import nn
from torch.optim import optimizer
from torch.utils import _foreach_utils

def snapshot():
    hooks = {name: len(value) for name, value in vars(nn.modules.module).items() if name.endswith("_hooks")}
    classes = [dict(vars(cls)) for cls in (nn.Module, optimizer.Optimizer, nn.parallel.DistributedDataParallel)]
    foreach = [list(module._foreach_supported_types) for module in (optimizer, _foreach_utils)]
    return hooks, classes, foreach, dict(os.environ)

before = snapshot()
import zeroshard
assert snapshot() == before, "importing changed torch"
zeroshard.prepare(nn.Linear(2, 2))
assert snapshot() != before, "the snapshot misses what prepare() changes"
"""


@pytest.mark.timeout(120)
def test_importing_the_package_patches_nothing():
    done = subprocess.run([sys.executable, "-c", SNAPSHOT], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
