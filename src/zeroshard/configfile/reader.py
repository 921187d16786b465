"""From a path to a `ConfigFile`, with the checks that take more than one key."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeroshard.configfile import accelerate_keys, deepspeed_keys, document, scaling
from zeroshard.configfile.document import Node
from zeroshard.configfile.record import ConfigFile
from zeroshard.configfile.rules import Reading, Section
from zeroshard.configfile.values import AUTO
from zeroshard.errors import ZeroshardError

_PATH_VARIABLE = "ZEROSHARD_CONFIG"
# A script may change folder before `prepare`, and the file may name another by a relative path.
_FOLDER_VARIABLE = "ZEROSHARD_LAUNCH_DIR"
_used: set[Path] = set()


def read(path: str | os.PathLike[str], working_dir: Path | None = None) -> ConfigFile:
    """Read a file of either kind. Refused keys are in its account; only a file that cannot be parsed raises here."""
    if not isinstance(path, str | os.PathLike):
        raise ZeroshardError(f"The config file's path is a {type(path).__name__}. Pass a string or a Path.")
    file = Path(os.path.expanduser(path))
    nodes = document.parse(file)
    reading = Reading(working_dir or Path.cwd())
    (accelerate_keys.read if _is_accelerate(nodes, file) else deepspeed_keys.read)(nodes, file, reading)
    return _settled(file.absolute(), reading)


def read_inline(config: Mapping[str, Any] | str, name: str) -> ConfigFile:
    """A DeepSpeed config that a script holds as a dict or as JSON text. Messages call it `name`."""
    text = config if isinstance(config, str) else json.dumps(dict(config), indent=1, default=str)
    label = Path(name)
    reading = Reading(Path.cwd())
    deepspeed_keys.read(document.parse_text(text, label), label, reading)
    return _settled(label, reading)


def _settled(path: Path, reading: Reading) -> ConfigFile:
    _settle_precision(reading)
    _settle_offload(reading)
    _settle_sharding(reading)
    return ConfigFile(path, reading.account(), reading.settings)


def hand_on(file: ConfigFile) -> dict[str, str]:
    """The environment variables by which a launcher gives its ranks a file."""
    return {_PATH_VARIABLE: str(file.path), _FOLDER_VARIABLE: os.getcwd()}


def handed_on() -> ConfigFile | None:
    """The file that this process's launcher gave it, if any."""
    path = os.environ.get(_PATH_VARIABLE)
    folder = os.environ.get(_FOLDER_VARIABLE)
    return read(path, Path(folder) if folder else None) if path else None


def note_use(file: ConfigFile | None) -> None:
    """A model is being sharded as this file says."""
    if file is not None:
        _used.add(file.path)


def is_used(path: str) -> bool:
    return Path(path) in _used


def _is_accelerate(nodes: Mapping[str, Node], path: Path) -> bool:
    if accelerate_keys.SIGNATURE & nodes.keys():
        return True

    def likeness(keys: Section) -> int:
        # Near misses count, so that a misspelt key gets its hint from the right table.
        return sum(bool(difflib.get_close_matches(name[:100], keys.rules, 1, 0.8)) for name in list(nodes)[:100])

    accelerate = likeness(accelerate_keys.KEYS)
    deepspeed = likeness(deepspeed_keys.KEYS)
    if not accelerate and not deepspeed:
        found = ", ".join(f"`{name[:40]}`" for name in list(nodes)[:3])
        raise ZeroshardError(
            f"{path} is neither a DeepSpeed nor an Accelerate config: it has none of their keys, such as "
            f"`zero_optimization` or `distributed_type`{f', but {found}' if found else ''}. Check the path."
        )
    return accelerate > deepspeed


def _settle_precision(reading: Reading) -> None:
    if reading.get("fp16") is True and reading.get("bf16") is True:
        reading.refuse("bf16", f"it contradicts {reading.settings['fp16'].origin}. Enable only one")
    scale = {name: reading.get(f"scaling.{name}", AUTO) for name in scaling.DEFAULTS}
    scale = {name: scaling.DEFAULTS[name] if value is AUTO else value for name, value in scale.items()}
    if reading.get("fp16") is False:
        for name in scale:
            reading.drop(f"scaling.{name}", "fp16 is switched off")
    elif scale["fixed"]:
        for name in scale.keys() - {"fixed"}:
            reading.drop(f"scaling.{name}", "the loss scale is fixed")
    elif scale["min_scale"] > 2.0 ** scale["power"]:
        reading.refuse("scaling.min_scale", f"it is above the initial scale, 2**{scale['power']}. Lower it")


def _settle_offload(reading: Reading) -> None:
    if reading.get("offload_params") in ("cpu", "disk") and _stage(reading) != 3:
        reading.drop("offload_params", "below stage 3 DeepSpeed offloads no parameters either")
    names = ("offload_optimizer", "offload_params")
    on_disk = [name for name in names if reading.get(name) == "disk"]
    with_folder = [name for name in on_disk if isinstance(reading.get(f"{name}.dir"), str)]
    for name in names:
        if name in on_disk and not with_folder:
            reading.refuse(name, "offload to disk needs a folder. Set its nvme_path")
        if name not in on_disk:
            reading.drop(f"{name}.dir", "this state is not offloaded to disk")
        elif with_folder and name != with_folder[0]:
            reading.drop(f"{name}.dir", f"one folder holds both, {reading.get(f'{with_folder[0]}.dir')}")
        if reading.get(name) not in ("cpu", "disk"):
            reading.drop(f"{name}.pin_memory", "this state is not offloaded")


def _settle_sharding(reading: Reading) -> None:
    if _stage(reading) == 0:
        reading.drop("shard_size", "stage 0 shards nothing")
    compressed = [name for name in ("compress_weights", "compress_gradients") if reading.get(name) is True]
    if len(compressed) == 1:
        reading.drop(compressed[0], "compress_traffic rounds both weights and gradients, so with one key neither is")
    if reading.get("recompute") is not True:
        reading.drop("offload_activations", "activations are not recomputed")
    replicas = reading.get("replicas")
    ranks = reading.get("launch.ranks")
    size = reading.get("shard_size")
    # A refused kind of parallelism would have taken up the other ranks.
    comparable = all(isinstance(count, int) for count in (replicas, ranks, size)) and not reading.account().refused
    if comparable and size * replicas != ranks:
        reading.refuse("replicas", f"{replicas} replicas of {size} ranks are not num_processes={ranks}. Change one")
    else:
        reading.drop("replicas", "it follows from dp_shard_size and the number of ranks")


def _stage(reading: Reading) -> int:
    stage = reading.get("zeroshard.stage", reading.get("stage", AUTO))
    return 2 if stage is AUTO else stage
