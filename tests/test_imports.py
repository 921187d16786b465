"""The package's structure: which way imports point, and where torch's internals are touched."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import zeroshard
from zeroshard import frameworks

PACKAGE = Path(zeroshard.__file__).parent
FILES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
MODULES = {file.removesuffix(".py").removesuffix("/__init__").replace("/", "."): tree for file, tree in FILES.items()}
# Lowest first, as docs/internals/architecture.md lists them. A module may import from its own layer and from those
# before it. The longest name that fits a module says in which layer it is.
LAYERS = [
    {"errors", "_compat", "_patches", "process", "layout", "scaler"},
    {"config", "configfile"},
    {"kernels"},
    {"memory"},
    {"comm.channels"},
    {"comm.health", "comm.network"},
    {"comm.control"},
    {"comm"},
    {"tensor"},
    {"engine", "engine.setup", "engine.special"},
    {"engine.weights"},
    {"engine.interop"},
    {"engine.options"},
    {"optim"},
    {"checkpoint"},
    {"api"},
    {"frameworks", "__init__"},
    {"cli", "check", "demo", "integrations", "__main__"},
]
LAYER_OF = {name: height for height, layer in enumerate(LAYERS) for name in layer}
# What the integrations may import: the public API, the core's interface for them, options, and the lowest layer.
FOR_INTEGRATIONS = {"__init__", "frameworks", "integrations", *LAYERS[0], *LAYERS[1]}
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


def imported_modules(module):
    """Ours, with those that are imported only for their types, or within a function."""
    found = set()
    for name in imported_names(MODULES[module]):
        package, _, rest = name.partition(".")
        if package == "zeroshard":
            found.add(rest if rest in MODULES else rest.rpartition(".")[0] or "__init__")
    return found - {module}


def part_of(module):
    return max((name for name in LAYER_OF if f"{module}.".startswith(f"{name}.")), key=len)


def test_imports_point_one_way():
    upward = [
        f"{module} imports {other}"
        for module in MODULES
        for other in imported_modules(module)
        if LAYER_OF[part_of(other)] > LAYER_OF[part_of(module)]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_cycle():
    order = graphlib.TopologicalSorter({module: imported_modules(module) for module in MODULES}).static_order()
    assert sorted(order) == sorted(MODULES)  # or it raises, and names the cycle


def test_the_integrations_reach_the_core_through_one_module():
    used = {other for module in MODULES if part_of(module) == "integrations" for other in imported_modules(module)}
    assert {
        other for other in used if part_of(other) not in FOR_INTEGRATIONS or other.startswith("frameworks.")
    } == set()

    names = {
        node.attr
        for file, tree in FILES.items()
        if file.startswith("integrations/")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "frameworks"
    }
    assert names == set(frameworks.__all__)


def test_at_most_eight_modules_lie_at_the_top():
    assert len([file for file in FILES if "/" not in file]) <= 8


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
