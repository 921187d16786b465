"""Accelerate's keys, as of 1.x, with those that earlier versions had."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from zeroshard.configfile import deepspeed_keys, document, own_keys, values
from zeroshard.configfile.account import Verdict
from zeroshard.configfile.deepspeed_keys import TUNING, parallelism, tier
from zeroshard.configfile.document import Node
from zeroshard.configfile.rules import NotNeeded, Reading, Rule, Section, Sets, not_needed, only
from zeroshard.configfile.values import AUTO, Invalid, choice, flag, whole
from zeroshard.errors import ZeroshardError

# Keys that no DeepSpeed file has.
SIGNATURE = frozenset({"distributed_type", "compute_environment", "deepspeed_config", "fsdp_config", "num_processes"})

_PLAIN = "NO MULTI_GPU MULTI_CPU MULTI_XPU MULTI_NPU MULTI_MLU MULTI_MUSA MULTI_SDAA MULTI_HPU MULTI_NEURON"
_FOREIGN = ("MEGATRON_LM", "TP", "XLA", "TPU")
_KIND = choice({name: name for name in ("DEEPSPEED", "FSDP", *_PLAIN.split(), "MPS", *_FOREIGN)})
_PRECISION = choice({"no": "fp32", "fp32": "fp32", "fp16": "fp16", "bf16": "bf16", "fp8": "fp8"})
_ONE_COMMAND_A_HOST = "zeroshard launch is run on each host, and starts no remote shell"
_DEFAULT_STAGES = {"DEEPSPEED": ("deepspeed_config.zero_stage", 2), "FSDP": ("fsdp_config.fsdp_sharding_strategy", 3)}
# In the order of the numbers that older files use, from 1: the stage, and whether shards stay within a host.
_STRATEGIES = {
    "FULL_SHARD": (3, False),
    "SHARD_GRAD_OP": (2, False),
    "NO_SHARD": (0, False),
    "HYBRID_SHARD": (3, True),
    "HYBRID_SHARD_ZERO2": (2, True),
}


def _kind(node: Node) -> str:
    return "NO" if values.is_off(node) else _KIND(node)  # YAML tools rewrite a bare NO as false.


def _distributed_type(node: Node, reading: Reading) -> None:
    kind = _kind(node)
    if kind in _FOREIGN:
        raise Invalid("zeroshard replaces DEEPSPEED, FSDP and the plain MULTI_GPU kinds only. Choose one of them")
    if kind in ("DEEPSPEED", "FSDP"):
        reading.set(node, "kind", kind, f"{kind.lower()}_config is read")
    else:
        reading.set(node, "kind", kind)
        reading.set(node, "stage", 0, "stage=0: plain data parallelism")


def _mixed_precision(node: Node, reading: Reading) -> None:
    precision = "fp32" if values.is_off(node) or values.is_auto(node) else _PRECISION(node)
    if precision == "fp8":
        reading.set(node, "fp8", True)
        reading.set(node, "bf16", True, "precision='bf16', and Accelerator converts the linear layers with torchao")
    elif precision == "fp32":
        # Accelerate writes 'no' into every file, and lets an argument or a DeepSpeed file say otherwise.
        reading.note(node, Verdict.APPLIED, "precision='fp32', unless an argument or a DeepSpeed file names another")
    else:
        reading.set(node, precision, True, f"precision={precision!r}")


def _old_fp16(node: Node, reading: Reading) -> None:
    if flag(node):
        reading.set(node, "fp16", True, "precision='fp16'")
    else:
        reading.note(node, Verdict.NOT_NEEDED, "it is switched off")


def _devices(node: Node) -> str | None:
    if values.word(node) == "all":
        return None
    names = re.findall(r"[^][,\s]+", node.text)
    if not names or not all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", name) for name in names):
        raise Invalid("it must be `all`, or numbers such as 0,1")
    return ",".join(names)


def _locate(node: Node, reading: Reading) -> Path:
    """Accelerate looks in the working folder. People also keep the two files side by side."""
    written = values.path(node).replace("\\", "/")
    places = list(dict.fromkeys(folder / written for folder in (reading.working_dir, node.path.absolute().parent)))
    found = [place for place in places if place.exists()]
    if not found:
        raise Invalid(f"there is no file at {' or '.join(map(str, places))}. Correct the path")
    if not found[0].samefile(found[-1]):
        raise Invalid(f"it could mean {found[0]} or {found[1]}. Write an absolute path")
    return found[0].resolve()


def _deepspeed_file(node: Node, reading: Reading) -> None:
    try:
        path = _locate(node, reading)
        nodes = document.parse(path)
    except (ZeroshardError, OSError) as error:
        raise Invalid(str(error)) from None
    if SIGNATURE & nodes.keys():
        raise Invalid(f"{path} is an Accelerate file too, which could make a cycle. Name a DeepSpeed file")
    reading.set(node, "deepspeed_path", path, f"{path} is read")
    deepspeed_keys.read(nodes, path, reading)


def _sharded_init(node: Node, reading: Reading) -> None:
    reading.set(node, "sharded_init", flag(node))
    reading.note(node, Verdict.NOT_NEEDED, "it changes no result; zeroshard.sharded_init builds a model shard by shard")


def _strategy(node: Node, reading: Reading) -> None:
    if node.text.isdigit():
        stage, by_host = list(_STRATEGIES.values())[whole(1, len(_STRATEGIES))(node) - 1]
    else:
        stage, by_host = choice(_STRATEGIES | {"_HYBRID_SHARD_ZERO2": (2, True)})(node)
    reading.set(node, "shard_by_host", by_host)
    reading.set(node, "stage", stage, f"stage={stage}" + (", sharded within each host" if by_host else ""))


def _reshard(node: Node, reading: Reading) -> None:
    if values.word(node) in ("true", "false", "yes", "no", "on", "off"):
        reading.set(node, "stage", 3 if flag(node) else 2)
    else:
        _strategy(node, reading)


def _fsdp_offload(node: Node, reading: Reading) -> None:
    # FSDP steps the optimizer wherever the parameters are.
    place = "cpu" if flag(node) else None
    reading.set(node, "offload_optimizer", place)
    if reading.get("stage", 3) == 3:
        reading.set(node, "offload_params", place, f"offload_params={place!r}, offload_optimizer={place!r}")


_FSDP_KEYS: dict[str, Rule] = {
    "sharding_strategy": _strategy,
    "reshard_after_forward": _reshard,
    "offload_params": _fsdp_offload,
    "cpu_offload": _fsdp_offload,
    "activation_checkpointing": Sets("recompute", flag, auto=False),
    "activation_checkpointing_offload": Sets("offload_activations", flag, auto=False),
    "cpu_ram_efficient_loading": _sharded_init,
    "version": NotNeeded("one engine stands in for both"),
    "sync_module_states": NotNeeded("rank 0's weights are always broadcast"),
    "use_orig_params": NotNeeded("parameters always keep their identity"),
    "state_dict_type": NotNeeded("state_dict() is always whole, and zeroshard.save always sharded"),
    "ignored_modules": NotNeeded("every module is sharded, and behaves as if it were not"),
    **not_needed(
        "units are chosen automatically; the units option names them",
        "auto_wrap_policy transformer_layer_cls_to_wrap min_num_params",
    ),
    **not_needed(TUNING, "backward_prefetch backward_prefetch_policy forward_prefetch limit_all_gathers"),
}


def _fsdp(node: Node, reading: Reading) -> None:
    if not isinstance(node.value, dict):
        raise Invalid("it must be a section, with keys such as `fsdp_version`")
    keys = {name.removeprefix("fsdp_"): child for name, child in node.value.items() if child.value is not None}
    rules = dict(_FSDP_KEYS)
    if "sharding_strategy" in keys and "reshard_after_forward" in keys:
        second = "version" in keys and values.word(keys["version"]) in ("2", "2.0")
        unread = "sharding_strategy" if second else "reshard_after_forward"
        rules[unread] = NotNeeded("this version of FSDP takes the stage from the other key")
    # Offload depends on the stage, so it is read last.
    ordered = dict(sorted(node.value.items(), key=lambda item: "offload" in item[0]))
    Section(rules, prefix="fsdp_").walk(ordered, reading)


_DEEPSPEED = Section(
    {
        "zero_stage": deepspeed_keys.STAGE,
        "deepspeed_config_file": _deepspeed_file,
        "gradient_accumulation_steps": deepspeed_keys.ACCUMULATION,
        "gradient_clipping": deepspeed_keys.CLIPPING,
        "offload_optimizer_device": Sets("offload_optimizer", tier),
        "offload_param_device": Sets("offload_params", tier),
        "offload_optimizer_nvme_path": Sets("offload_optimizer.dir", values.path),
        "offload_param_nvme_path": Sets("offload_params.dir", values.path),
        "zero3_init_flag": _sharded_init,
        "zero3_save_16bit_model": NotNeeded("state_dict() always gives whole weights"),
        "deepspeed_moe_layer_cls_names": NotNeeded("ranks may use different experts without notice"),
        **not_needed(
            _ONE_COMMAND_A_HOST,
            "deepspeed_multinode_launcher deepspeed_hostfile deepspeed_exclusion_filter deepspeed_inclusion_filter",
        ),
        **not_needed(
            "Accelerate does not read it here either",
            "train_batch_size train_micro_batch_size_per_gpu steps_per_print overlap_comm",
        ),
    }
)


_FP8 = Section(
    {
        "backend": only(lambda node: values.word(node) == "ao", "only torchao is supported for fp8. Write AO"),
        "pad_inner_dim": Sets("fp8.pad_inner_dim", flag, auto=False),
        "enable_fsdp_float8_all_gather": NotNeeded("it is for FSDP2; compress_traffic sends 8-bit weights here"),
        **not_needed(
            "torchao does not read it",
            """amax_compute_algo amax_compute_algorithm amax_history_len amax_history_length fp8_format interval margin
            opt_level optimization_level override_linear_precision use_autocast_during_eval""",
        ),
    }
)


def _fp8_config(node: Node, reading: Reading) -> None:
    if reading.get("fp8"):
        _FP8(node, reading)
    else:
        reading.note(node, Verdict.NOT_NEEDED, "it is read only with mixed_precision fp8")


def _only_for(kind: str, rule: Rule) -> Rule:
    def gated(node: Node, reading: Reading) -> None:
        if reading.get("kind") == kind:
            rule(node, reading)
        else:
            reading.note(node, Verdict.NOT_NEEDED, f"distributed_type is not {kind}")

    return gated


KEYS = Section(
    {
        "distributed_type": _distributed_type,
        own_keys.SECTION: own_keys.KEYS,
        "compute_environment": only(
            lambda node: values.word(node) == "local_machine",
            "zeroshard launch starts jobs on the hosts that it is run on. Write LOCAL_MACHINE",
        ),
        "mixed_precision": _mixed_precision,
        "fp16": _old_fp16,
        "deepspeed_config": _only_for("DEEPSPEED", _DEEPSPEED),
        "fsdp_config": _only_for("FSDP", _fsdp),
        "parallelism_config": Section(
            {
                "tp_size": parallelism("tensor"),
                "cp_size": parallelism("context"),
                "sp_size": parallelism("sequence"),
                "dp_shard_size": Sets("shard_size", lambda node: max(whole(-1)(node), 0) or None),
                "dp_replicate_size": Sets("replicas", whole(1)),
                **not_needed(
                    "it matters only with context or sequence parallelism",
                    """cp_backend cp_comm_strategy sp_backend sp_seq_length sp_seq_length_is_variable
                    sp_attn_implementation""",
                ),
            },
            prefix="parallelism_config_",
        ),
        "tp_config": Section({"tp_size": parallelism("tensor")}),
        "megatron_lm_config": NotNeeded("it is read only with distributed_type MEGATRON_LM"),
        "fp8_config": _fp8_config,
        "num_processes": Sets("launch.ranks", lambda node: max(whole(-1)(node), 0) or None),
        "num_machines": Sets("launch.hosts", whole(1)),
        "machine_rank": Sets("launch.host_rank", whole(0)),
        "main_process_ip": Sets("launch.address", values.text),
        "main_process_port": Sets("launch.port", whole(0, 65535)),
        "rdzv_backend": Sets("launch.rendezvous", choice({"static": "static", "c10d": "c10d"})),
        "gpu_ids": Sets("launch.devices", _devices),
        "use_cpu": Sets("launch.cpu", flag),
        "mpirun_config": NotNeeded(_ONE_COMMAND_A_HOST),
        "debug": NotNeeded("it adds checks, and changes no result"),
        **not_needed("it changes only speed; torch.compile the model if you wish", "dynamo_config dynamo_backend"),
        **not_needed(TUNING, "same_network enable_cpu_affinity ipex_config ipex num_cpu_threads_per_process"),
        **not_needed(
            "it is for TPUs",
            """main_training_function downcast_bf16 tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_env tpu_vm
            command_file commands""",
        ),
    }
)


def read(nodes: Mapping[str, Node], path: Path, reading: Reading) -> None:
    # The kind decides which section counts, so it is read first.
    KEYS.walk({name: node for name, node in nodes.items() if name == "distributed_type"}, reading)
    sections = [kind for kind in ("DEEPSPEED", "FSDP") if getattr(nodes.get(f"{kind.lower()}_config"), "value", None)]
    if len(sections) == 2 and "distributed_type" not in nodes:
        raise ZeroshardError(f"{path} has both deepspeed_config and fsdp_config. Add distributed_type to choose one.")
    implied = sections[0] if sections else "MULTI_GPU"
    reading.default(path, "distributed_type", "kind", implied, f"read as {implied}")
    rest = [name for name in nodes if name != "distributed_type"]
    rest.sort(key=lambda name: name == "fp8_config")  # after the precision, which decides whether it counts
    KEYS.walk({name: nodes[name] for name in rest}, reading)

    key, stage = _DEFAULT_STAGES.get(reading.get("kind"), ("distributed_type", 0))
    reading.default(path, key, "stage", stage, f"stage={stage}, Accelerate's default")
    if reading.get("kind") == "DEEPSPEED":
        key = "deepspeed_config.gradient_clipping"
        reading.default(path, key, "max_grad_norm", AUTO, 'it is "auto": 1.0 under Accelerate, and else the script\'s')
    if reading.get("kind") == "NO":
        reading.default(path, "num_processes", "launch.ranks", 1, "one rank")
