"""Accelerate's `DeepSpeedPlugin`, wherever a job's DeepSpeed config comes from. Scripts read it, and edit it."""

from __future__ import annotations

import copy
import functools
from typing import Any

from accelerate import DeepSpeedPlugin, DistributedType
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import patch_environment
from accelerate.utils.deepspeed import HfDeepSpeedConfig

from zeroshard import Config, configfile
from zeroshard.integrations import _settings
from zeroshard.integrations.deepspeed import zero  # noqa: F401 (it gives parameters their `ds_shape`)

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_AS_READ = "config_as_last_read"  # an attribute of a plug-in
_TRAINERS = "values_from_trainer"  # another


def from_the_environment() -> DeepSpeedPlugin | None:
    """As `accelerate launch` sets it up for a DeepSpeed file, and as some scripts do themselves."""
    return DeepSpeedPlugin() if _settings.is_set(_settings.USES_DEEPSPEED) else None


def for_file(config: Config, holder: Any = HfDeepSpeedConfig) -> DeepSpeedPlugin | None:
    """Under the drop-in, a plug-in that says what the launcher's file does. What that leaves open is "auto"."""
    file = config.file
    if _settings.drop_in is None or file is None or not file.is_deepspeeds:
        return None
    content = _settings.as_dict(file.path) if file.value("kind") is None else _from_yaml(file)
    content.setdefault("zero_optimization", {"stage": config.stage})
    return of(holder(dict.fromkeys(_BATCH_KEYS, "auto") | content))


def _from_yaml(file: configfile.ConfigFile) -> dict[str, Any]:
    if file.deepspeed_path is not None:
        return _settings.as_dict(file.deepspeed_path)
    sharding = {"stage": file.value("stage")}
    for name, key in (("offload_optimizer", "offload_optimizer"), ("offload_params", "offload_param")):
        device = {None: "none", "cpu": "cpu", "disk": "nvme"}[file.value(name)]
        sharding[key] = {"device": device, "nvme_path": file.value(f"{name}.dir")}
    clipping = file.value("max_grad_norm")
    return {
        "zero_optimization": sharding,
        "gradient_clipping": "auto" if clipping is None else clipping,
        "gradient_accumulation_steps": file.accumulation_steps or "auto",
    }


def of(holder: HfDeepSpeedConfig) -> DeepSpeedPlugin:
    holder.config.setdefault("zero_optimization", {"stage": 0})  # Accelerate insists on the section
    with patch_environment(accelerate_config_ds_fields=""):  # by which it refuses a config beside a YAML's own keys
        plugin = DeepSpeedPlugin(hf_ds_config=holder)
    mark_as_read(plugin)
    return plugin


def mark_as_read(plugin: DeepSpeedPlugin) -> None:
    setattr(plugin, _AS_READ, copy.deepcopy(plugin.deepspeed_config))


def is_unread(plugin: DeepSpeedPlugin | None) -> bool:
    """Whether it is new, or the script has edited it since its settings were last taken."""
    return plugin is not None and getattr(plugin, _AS_READ, None) != plugin.deepspeed_config


def read(plugin: DeepSpeedPlugin, batch: bool = True) -> Config:
    """Its settings. Without `batch`, the framework's arguments alone decide the batch."""
    content = {key: value for key, value in plugin.deepspeed_config.items() if batch or key not in _BATCH_KEYS}
    content |= {key: "auto" for key, value in getattr(plugin, _TRAINERS, {}).items() if content.get(key) == value}
    return _settings.from_deepspeed(content, "deepspeed_plugin")


def note_trainers_values(plugin: DeepSpeedPlugin) -> None:
    """What a Trainer has filled in since the plug-in was read stays "auto" for the script's own loops."""
    earlier = getattr(plugin, _AS_READ)
    setattr(plugin, _TRAINERS, {key: plugin.deepspeed_config[key] for key in earlier if earlier[key] == "auto"})


def fill_in(plugin: DeepSpeedPlugin, values: dict[str, Any]) -> None:
    """Replace "auto" by what the job has settled on, since libraries make their other engines from this config."""
    for key, value in values.items():
        if value is not None:
            plugin.fill_match(key, must_match=False, **{key: value})
    mark_as_read(plugin)


def shown() -> DeepSpeedPlugin | None:
    """The plug-in of an earlier Accelerator."""
    return AcceleratorState._shared_state.get("deepspeed_plugins")


def show(plugin: DeepSpeedPlugin | None) -> None:
    """Have every `AcceleratorState` give this plug-in. Accelerate's own code goes by `distributed_type`."""
    _answer_for_any_type()
    if AcceleratorState._shared_state:
        AcceleratorState._shared_state["deepspeed_plugins"] = plugin


@functools.cache
def _answer_for_any_type() -> None:
    own = AcceleratorState.deepspeed_plugin.fget

    def deepspeed_plugin(state: AcceleratorState) -> Any:
        return own(state) if state.distributed_type == DistributedType.DEEPSPEED else shown()

    AcceleratorState.deepspeed_plugin = property(deepspeed_plugin)


def stop_starting_deepspeed() -> None:
    """The script, or a `PartialState` that saw the launcher's variable, may have marked the job as DeepSpeed's."""
    for shared in (PartialState._shared_state, AcceleratorState._shared_state):
        if shared.get("distributed_type") == DistributedType.DEEPSPEED:
            state = PartialState()
            on_cpu = state.device.type == "cpu"
            shared["distributed_type"] = state._prepare_backend(cpu=on_cpu)[1]
