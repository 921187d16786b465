"""DeepSpeed's keys, as of 0.20, with those that earlier versions had."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from zeroshard.configfile import optimizers, own_keys, schedules, values
from zeroshard.configfile.account import Verdict
from zeroshard.configfile.document import Node, is_comment
from zeroshard.configfile.rules import (
    NotNeeded,
    Reading,
    Rule,
    Section,
    Sets,
    Unsupported,
    above_one,
    enabled_anywhere,
    not_needed,
    only,
    switched_on,
)
from zeroshard.configfile.values import choice, flag, number, whole

TUNING = "tuning that is automatic here"
_LOGGING = "logging and profiling change no result"
_CHECKPOINTS = "checkpoints hold whole master weights, and load at any number of ranks"
_ROUNDING = "it affects only rounding; gradients accumulate in fp32, and are divided after their sum"
_UNREAD = "DeepSpeed does not read it either"

STAGE = Sets("stage", whole(0, 3))
CLIPPING = Sets("max_grad_norm", lambda node: 0.0 if values.is_off(node) else number(node))
ACCUMULATION = Sets("accumulation_steps", whole(1))
_DTYPES = {"float32": "fp32", "bfloat16": "bf16 bfp16", "float16": "fp16 half"}  # torch's name, and the other ones
REDUCE_DTYPE = Sets(
    "reduce_dtype",
    choice({word: name for name, words in _DTYPES.items() for word in (*words.split(), name, f"torch.{name}")}),
)
_TIER = choice({"none": None, "cpu": "cpu", "nvme": "disk"})


def tier(node: Node) -> str | None:
    return None if values.is_off(node) else _TIER(node)


def parallelism(kind: str) -> Unsupported:
    reason = f"{kind} parallelism changes what each rank computes, and zeroshard does not set it up. Remove the key"
    return Unsupported(reason, above_one)


def _feature(what: str) -> Unsupported:
    return Unsupported(f"zeroshard has no {what}, and the result would differ without it. Remove the key")


def _old_offload(name: str) -> Rule:
    def rule(node: Node, reading: Reading) -> None:
        if flag(node):
            reading.set(node, name, "cpu")
        else:
            reading.note(node, Verdict.NOT_NEEDED, "it is switched off")

    return rule


def _old_zero(node: Node, reading: Reading) -> None:
    """`"zero_optimization": true` dates from when there was only stage 1."""
    reading.set(node, "stage", whole(0, 3)(node) if node.text.isdigit() else int(flag(node)))


def _offload(name: str) -> Section:
    rules: dict[str, Rule] = {
        "device": Sets(name, tier),
        "nvme_path": Sets(f"{name}.dir", values.path),
        "pin_memory": Sets(f"{name}.pin_memory", flag),
        "ratio": NotNeeded("all of the state is offloaded; memory_budget offloads only what does not fit"),
        **not_needed(
            TUNING,
            """buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write fast_init super_offload
            cpuadam_cores_perc""",
        ),
    }
    return Section(rules, shorthand=rules["device"])


def _steps_per_print(node: Node, reading: Reading) -> None:
    try:
        reading.set(node, "steps_per_report", whole(1)(node), "the steps between two breakdowns, if any is asked for")
    except values.Invalid:  # Accelerate writes infinity
        reading.note(node, Verdict.NOT_NEEDED, _LOGGING)


_DTYPE = choice(
    dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), "bf16")
    | dict.fromkeys(("fp16", "float16", "half", "torch.float16"), "fp16")
)


def _autocast(node: Node, reading: Reading) -> None:
    if not switched_on(node):
        reading.note(node, Verdict.NOT_NEEDED, "it is switched off")
        return
    keys = node.value if isinstance(node.value, dict) else {}
    precision = _DTYPE(keys["dtype"]) if "dtype" in keys else "fp16"  # autocast's default on a GPU

    def enable(key: Node, reading: Reading) -> None:
        reading.set(key, precision, True, f"precision={precision!r}")

    rules: dict[str, Rule] = {"enabled": enable, "dtype": enable, "lower_precision_safe_modules": NotNeeded(_ROUNDING)}
    Section(rules, shorthand=enable)(node, reading)


_SCALING: dict[str, Rule] = {
    "loss_scale": Sets("scaling.fixed", number),
    "initial_scale_power": Sets("scaling.power", whole(0, 127)),
    "loss_scale_window": Sets("scaling.growth_interval", whole(1)),
    "hysteresis": Sets("scaling.hysteresis", whole(1)),
    "consecutive_hysteresis": Sets("scaling.consecutive", flag),
    "min_loss_scale": Sets("scaling.min_scale", number),
}
_SHORT_MASTERS = Unsupported("master weights and optimizer state are always fp32 here. Remove the key")
_BOTH_PRECISIONS: dict[str, Rule] = {
    "auto_cast": NotNeeded("inputs need no cast"),
    **not_needed("a step with a non-finite gradient is always skipped", "check_grad_overflow check_overflow"),
    **not_needed(_UNREAD, "opt_level fp16_opt_level type"),
}
_FP16 = Section(
    {"enabled": Sets("fp16", flag), "fp16_master_weights_and_grads": _SHORT_MASTERS, **_SCALING, **_BOTH_PRECISIONS},
    shorthand=Sets("fp16", flag),
)
_BF16 = Section(
    {
        "enabled": Sets("bf16", flag),
        "immediate_grad_update": NotNeeded(TUNING),
        "bf16_master_weights_and_grads": _SHORT_MASTERS,
        "bf16_optimizer_states": _SHORT_MASTERS,
        **dict.fromkeys(_SCALING, NotNeeded("DeepSpeed scales no loss in bf16 either")),
        **_BOTH_PRECISIONS,
    },
    shorthand=Sets("bf16", flag),
)

_STAGE3_TUNING = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"""
_ZERO = Section(
    {
        "stage": STAGE,
        "overlap_comm": Sets("overlap", flag),
        "offload_optimizer": _offload("offload_optimizer"),
        "offload_param": _offload("offload_params"),
        "cpu_offload": _old_offload("offload_optimizer"),
        "cpu_offload_param": _old_offload("offload_params"),
        "cpu_offload_params": _old_offload("offload_params"),
        "cpu_offload_use_pin_memory": Sets("pin_memory", flag),
        "mics_shard_size": Sets("shard_size", lambda node: max(whole(-1)(node), 0) or None),
        "zero_hpz_partition_size": NotNeeded("it only saves traffic between hosts; shard_size does that here"),
        "zero_quantized_weights": Sets("compress_weights", flag),
        "zero_quantized_gradients": Sets("compress_gradients", flag),
        "zero_quantized_nontrainable_weights": _feature("compression of frozen weights"),
        "zeropp_loco_param": NotNeeded("compressed gradients are rounded without bias, so they need no error feedback"),
        "zenflow": _feature("ZenFlow, which delays some updates"),
        "ignore_unused_parameters": NotNeeded("unused parameters always work"),
        **not_needed(TUNING, _STAGE3_TUNING),
        **not_needed(TUNING, " ".join(f"stage3_{name}" for name in _STAGE3_TUNING.split())),
        **not_needed(
            TUNING,
            """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
            allgather_partitions allgather_bucket_size allgather_size sub_group_size legacy_stage1 round_robin_gradients
            parameter_alignment memory_efficient_linear override_module_apply leaf_module compute_grad_norm reflow
            retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory mics_hierarchical_params_gather
            max_elements_per_comm grad_hooks find_unused_parameters""",
        ),
        **not_needed(
            _CHECKPOINTS,
            """stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save elastic_checkpoint
            stage3_gather_fp16_weights_on_model_save gather_fp16_weights_on_model_save load_from_fp32_weights
            pipeline_loading_checkpoint""",
        ),
        **not_needed(_LOGGING, "log_trace_cache_warnings enable_sanity_checks"),
    },
    shorthand=_old_zero,
)

_TP_DETAILS = not_needed(
    "tensor parallelism follows the model's own tp_plan",
    """enabled dtype mpu tp_group tp_grain_size tp_overlap_comm injection_policy_tuple keep_module_on_host
    replace_with_kernel_inject partition_config preset_model vocab_parallel_lm_head""",
)
_TP_SIZE = Section({"tp_size": parallelism("tensor"), **_TP_DETAILS}, shorthand=parallelism("tensor"))
_AUTOTP_SIZE = Sets("autotp_size", whole(0), auto=False)
_OWN_ROUTER = "the model's own router and experts are used. Remove the key, and state it in the model's config"
_ROUTING = """route_norm score_apply score_func top_k num_expert_groups num_limited_groups routed_scaling_factor
    load_balance_coeff expert_activation"""
_EXPERTS = Section(
    {
        "enabled": only(switched_on, "it must be true or false"),
        "autoep_size": Sets("autoep_size", whole(0), auto=False),
        "expert_tensor_parallel_size": parallelism("tensor"),
        "route_scale": only(lambda node: number(node) == 1, _OWN_ROUTER),
        **dict.fromkeys(_ROUTING.split(), only(values.is_auto, _OWN_ROUTER)),
        **not_needed(
            "expert parallelism follows the model's own ep_plan",
            """preset_model moe_layer_pattern expert_pattern router_pattern expert_w1 expert_w2 expert_w3
            num_experts_attr top_k_attr has_shared_experts shared_experts_pattern shared_experts_gate_pattern""",
        ),
        **not_needed(
            "transformers chooses the kernels, and how tokens travel",
            """use_grouped_mm disable_triton_grouped_mm combine_impl row_weighting_impl gate_up_impl async_split_plan
            overlap_weight_grad deferred_dw_flush_period deferred_dw_rows_per_expert comm_backend comm_num_sm
            comm_qp_margin comm_max_tokens_per_rank skip_recompute_combine validate_folding_routing""",
        ),
    }
)


def _expert_parallel(node: Node, reading: Reading) -> None:
    if switched_on(node):
        _EXPERTS(node, reading)
    else:
        reading.note(node, Verdict.NOT_NEEDED, "it is switched off")


KEYS = Section(
    {
        "zero_optimization": _ZERO,
        own_keys.SECTION: own_keys.KEYS,
        "fp16": _FP16,
        "bf16": _BF16,
        "bfloat16": _BF16,
        "torch_autocast": _autocast,
        "gradient_clipping": CLIPPING,
        "gradient_accumulation_steps": ACCUMULATION,
        "train_batch_size": Sets("global_batch_size", whole(1)),
        "train_micro_batch_size_per_gpu": Sets("micro_batch_size", whole(1)),
        "optimizer": optimizers.read_section,
        "scheduler": schedules.read_section,
        "tensor_parallel": Section(
            {"autotp_size": _AUTOTP_SIZE, "tp": _TP_SIZE, "tensor_parallel": _TP_SIZE, **_TP_SIZE.rules},
            shorthand=parallelism("tensor"),
        ),
        "sequence_parallel_size": parallelism("sequence"),
        "pipeline": Section(
            {
                "stages": parallelism("pipeline"),
                **not_needed(
                    "it matters only to a DeepSpeed PipelineModule",
                    """partition seed_layers activation_checkpoint_interval pipe_partitioned grad_partitioned
                    use_reentrant""",
                ),
            }
        ),
        "expert_parallel": _expert_parallel,
        "amp": Unsupported("Apex AMP is not used here. Enable `fp16` or `bf16` instead"),
        "gradient_allreduce_op": only(
            lambda node: values.word(node) == "mean",
            "gradients are averaged over the ranks. Remove the key, and multiply the loss by their number",
        ),
        "deterministic_mode": Unsupported("it is the script's choice. Call torch.use_deterministic_algorithms(True)"),
        "data_types": Section(
            {
                "grad_accum_dtype": NotNeeded(_ROUNDING),
                "param_dtype": NotNeeded("the precision decides the parameters' type"),
                "buffer_dtype": NotNeeded("buffers keep their exact values"),
                "keep_in_fp32_modules": _feature("list of modules that stay in fp32"),
            }
        ),
        "compression_training": Unsupported(_feature("compression").reason, enabled_anywhere),
        "data_efficiency": Unsupported(_feature("data sampling or routing").reason, enabled_anywhere),
        "quantization": _feature("quantized training"),
        "quantize_training": _feature("quantized training"),
        "weight_quantization": _feature("weight quantization"),
        "eigenvalue": _feature("quantized training"),
        "curriculum_learning": _feature("curriculum learning"),
        "progressive_layer_drop": _feature("layer dropping"),
        "sparse_attention": _feature("sparse attention"),
        "elasticity": _feature("elastic choice of the batch size"),
        "activation_checkpointing": NotNeeded("it tunes DeepSpeed's own checkpoint function; see recompute"),
        "dataloader_drop_last": NotNeeded("it is for the loader that DeepSpeed builds; yours is left as it is"),
        "managed_gradient_accumulation": Sets("engine_counts_steps", flag, auto=False),
        "wall_clock_breakdown": Sets("step_reports", flag),
        "memory_breakdown": Sets("memory_reports", flag),
        "steps_per_print": _steps_per_print,
        **not_needed("any optimizer works", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
        **not_needed("it changes only speed; torch.compile the model if you wish", "compile graph_harvesting"),
        **not_needed(_CHECKPOINTS, "checkpoint nebula datastates"),
        **not_needed(
            _ROUNDING,
            "seq_parallel_communication_data_type fp32_allreduce prescale_gradients gradient_predivide_factor",
        ),
        "communication_data_type": REDUCE_DTYPE,
        **not_needed(
            TUNING,
            """aio autotuning disable_allgather allgather_size sparse_gradients vocabulary_size disable_python_gc
            hybrid_engine use_data_before_expert_parallelism""",
        ),
        **not_needed(
            _LOGGING,
            "dump_state log_level timers flops_profiler comms_logger tensorboard wandb comet csv_monitor trackio",
        ),
        # Strays that are common in published files.
        **not_needed(
            _UNREAD,
            """comms_config monitor_config distributed_backend gradient_checkpointing zero_allow_untested_optimizers
            zero3_init_flag zero3_save_16bit_model use_node_local_storage seed logging cuda_visible_devices""",
        ),
    },
    ignored_by="DeepSpeed",
)


def read(nodes: Mapping[str, Node], path: Path, reading: Reading) -> None:
    KEYS.walk(nodes, reading)
    if [name for name in nodes if not is_comment(name)] == [own_keys.SECTION]:
        reading.default(path, "zero_optimization", "kind", "ZEROSHARD", "so this is no DeepSpeed config")
        return
    if "gradient_clipping" in nodes and nodes["gradient_clipping"].value is None:
        reading.default(path, "gradient_clipping", "max_grad_norm", 0.0, "no clipping")  # null is not absent
    reading.default(path, "zero_optimization.stage", "stage", 0, "stage=0, DeepSpeed's default")
    reading.default(path, "gradient_clipping", "max_grad_norm", 1.0, "max_grad_norm=1.0, DeepSpeed's default")
