"""What becomes of each key."""

import json

import pytest
import torch

from zeroshard import Config, ZeroshardError, configfile
from zeroshard.configfile import accelerate_keys, deepspeed_keys, scaling
from zeroshard.configfile.rules import Section


def zero(**keys):
    return {"zero_optimization": keys}


def fsdp(**keys):
    return {"distributed_type": "FSDP", "fsdp_config": {f"fsdp_{name}": value for name, value in keys.items()}}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ({"train_batch_size": 8}, {"stage": 0}),
        ({"zero_optimization": True}, {"stage": 1}),
        (zero(stage="auto", overlap_comm=False), {"stage": 2, "overlap": False}),
        (zero(stage=2, cpu_offload=True), {"offload_optimizer": "cpu"}),
        (zero(stage=2, offload_param={"device": "cpu", "pin_memory": True}), {}),
        (zero(stage=2, offload_optimizer={"device": "none", "nvme_path": "/x"}), {}),
        (zero(stage=3, mics_shard_size=4), {"stage": 3, "shard_size": 4}),
        (zero(stage=3, mics_shard_size=-1, zero_quantized_weights=False), {"stage": 3}),
        (zero(stage=3, zero_quantized_gradients=True), {"stage": 3}),
        (zero(stage=3, zero_quantized_weights=True), {"stage": 3}),
        (
            zero(stage=3, zero_quantized_gradients=True, zero_quantized_weights=True),
            {"stage": 3, "compress_traffic": True},
        ),
        (
            zero(stage=3, offload_param={"device": "nvme", "nvme_path": "/x", "pin_memory": False}),
            {"stage": 3, "offload_params": "disk", "offload_dir": "/x", "pin_memory": False},
        ),
        (zero(stage=2) | {"gradient_clipping": 0}, {"max_grad_norm": None}),
        (zero(stage=2) | {"gradient_clipping": None}, {"max_grad_norm": None}),
        (zero(stage=2) | {"gradient_clipping": "auto"}, {"max_grad_norm": None}),
        (zero(stage=2) | {"bfloat16": {"enabled": True, "loss_scale": 8}}, {"precision": "bf16"}),
        (zero(stage=2) | {"fp16": {"enabled": True, "loss_scale": 8}}, {"precision": "fp16", "loss_scale": 8.0}),
        (zero(stage=2) | {"fp16": {"enabled": "auto", "loss_scale": 8}}, {}),
        (zero(stage=2) | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {"precision": "bf16"}),
        (zero(stage=2) | {"tensor_parallel": {"autotp_size": 1}, "amp": {"enabled": "auto"}}, {}),
        (zero(stage=2) | {"compression_training": {"pruning": {"shared_parameters": {"enabled": False}}}}, {}),
        (zero(stage=2) | {"reduce_bucket_size": 5e8}, {}),
        (zero(stage=2) | {"communication_data_type": "bf16"}, {"reduce_dtype": torch.bfloat16}),
        (zero(stage=2) | {"communication_data_type": "fp32"}, {}),
        (zero(stage=2) | {"communication_data_type": "auto"}, {}),
    ],
)
def test_deepspeed_keys_become_options(write, content, options):
    assert Config.from_file(write(content)) == Config(**{"max_grad_norm": 1.0} | options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("distributed_type: MULTI_GPU\nmixed_precision: fp16", {"stage": 0, "precision": "fp16"}),
        ("distributed_type: NO\nmixed_precision: no\ndeepspeed_config: {zero_stage: 3}", {"stage": 0}),
        (
            "distributed_type: DEEPSPEED\nfp16: true\nfsdp_config: {}",
            {"stage": 2, "precision": "fp16", "loss_scale": scaling.loss_scale({})},
        ),
        ("deepspeed_config: {zero_stage: 1, offload_optimizer_device: none}", {"stage": 1}),
        (fsdp(sharding_strategy=2), {"stage": 2}),
        (fsdp(sharding_strategy="NO_SHARD", reshard_after_forward=True), {"stage": 0}),
        (fsdp(version=2, sharding_strategy=1, reshard_after_forward=False), {"stage": 2}),
        (fsdp(offload_params=True), {"stage": 3, "offload_params": "cpu", "offload_optimizer": "cpu"}),
        (fsdp(offload_params=True, sharding_strategy=2), {"stage": 2, "offload_optimizer": "cpu"}),
        (fsdp(activation_checkpointing=True), {"stage": 3, "recompute": True}),
        (
            fsdp(sharding_strategy="HYBRID_SHARD") | {"num_processes": 8, "num_machines": 2},
            {"stage": 3, "shard_size": 4},
        ),
        (
            fsdp(version=2) | {"parallelism_config": {"parallelism_config_dp_shard_size": 2}},
            {"stage": 3, "shard_size": 2},
        ),
    ],
)
def test_accelerate_keys_become_options(write, content, options):
    assert Config.from_file(write(content)) == Config(**options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zero_optimisation": {"stage": 2}}, "`zero_optimisation`.*Did you mean `zero_optimization`"),
        (zero(stge=2), "line 3: `zero_optimization.stge`.*Did you mean `stage`"),
        (fsdp(ofload_params=True), "Did you mean `fsdp_offload_params`"),
        ("distributed_tpye: FSDP", "Did you mean `distributed_type`"),
        (zero(stage=2) | {"offload_optimizer": {"device": "cpu"}}, "Move it under `zero_optimization`"),
        (zero(stage=4), "from 0 to 3"),
        (zero(stage=True), "must be a number"),
        (zero(stage=2, offload_optimizer={"device": "cpus"}), "Did you mean `cpu`"),
        (zero(stage=2, offload_optimizer={"device": "nvme"}), "needs a folder"),
        (zero(stage=3, zero_quantized_nontrainable_weights=True), "nontrainable_weights.*frozen weights"),
        ({"tensor_parallel": {"tp": {"tp_size": 2}}}, "tp_size.*tensor parallelism"),
        ({"compression_training": {"pruning": {"shared_parameters": {"enabled": True}}}}, "compression"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "`bf16.enabled`.*contradicts `fp16.enabled`"),
        ({"fp16": {"enabled": True, "initial_scale_power": 2, "min_loss_scale": 8}}, "above the initial scale"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb.*pass an optimizer"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction"),
        ({"optimizer": {"type": "Adam", "params": {"weightdecay": 1}}}, "Did you mean `weight_decay`"),
        ({"scheduler": {"type": "WarmupDecay"}}, "Did you mean `WarmupDecayLR`"),
        ("distributed_type: MEGATRON_LM", "distributed_type"),
        ("distributed_type: FSDP\nfp8_config: {backend: TE}\nmixed_precision: fp8", "backend.*only torchao"),
        ({"expert_parallel": {"enabled": True, "autoep_size": 2, "top_k": 4}}, "top_k.*the model's own router"),
        ("distributed_type: FSDP\nparallelism_config: {cp_size: 2}", "context parallelism"),
        ("deepspeed_config: {deepspeed_config_file: absent.json}", "no file at .*absent.json"),
    ],
)
def test_a_key_is_refused_by_name(write, content, message):
    with pytest.raises(ZeroshardError, match=message):
        Config.from_file(write(content))


def key_paths(section):
    for name, rule in section.rules.items():
        yield (name,)
        if isinstance(rule, Section):
            yield from ((name, *rest) for rest in key_paths(rule))


@pytest.mark.parametrize("value", ["auto", "x", -1, 1e30, True, [1, [2]], {"a": None}])
def test_any_value_of_any_key_is_in_the_account_and_gives_a_config_or_a_refusal(write, value):
    for table, base in [(deepspeed_keys, {"log_level": 1}), (accelerate_keys, {"distributed_type": "DEEPSPEED"})]:
        for names in key_paths(table.KEYS):
            content = value
            for name in reversed(names):
                content = {name: content}
            file = configfile.read(write(base | content))
            assert any(entry.key.startswith(names[0]) for entry in file.account.entries)
            try:
                assert file.account.refused or Config(**file.options()).stage in (0, 1, 2, 3)
            except ZeroshardError as error:  # these are `prepare`'s own options, which Config checks
                assert names[0] == "zeroshard" and names[1] in str(error)


def test_the_account_of_a_refused_file_lists_every_key(write):
    content = zero(stage=2, reduce_bucket_size=5e8, offload_param={"device": "cpu"}) | {"sequence_parallel_size": 2}
    account = configfile.read(write(content)).account
    assert [(row["key"], row["verdict"], row["line"]) for row in json.loads(json.dumps(account.as_data()))] == [
        ("zero_optimization.stage", "applied", 3),
        ("zero_optimization.reduce_bucket_size", "not needed", 4),
        ("zero_optimization.offload_param.device", "not needed", 6),
        ("sequence_parallel_size", "refused", 9),
        ("gradient_clipping", "applied", None),
    ]
    assert "refused     sequence_parallel_size = 2" in str(account)
    assert str(account).endswith("2 applied, 2 not needed, 1 refused")


@pytest.mark.parametrize("place", ["ds.json", "jobs/ds.json"], ids=["working folder", "beside"])
def test_a_yaml_reads_the_json_that_it_names_and_fills_its_auto(write, place):
    write(zero(stage=3) | {"bf16": {"enabled": "auto"}, "gradient_accumulation_steps": 4}, place)
    text = "mixed_precision: bf16\nnum_processes: 2\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    config = Config.from_file(write(text + "  zero3_init_flag: true", "jobs/job.yaml"))
    assert config == Config(stage=3, precision="bf16", max_grad_norm=1.0)
    assert (config.file.accumulation_steps, config.file.launch.ranks, config.file.sharded_init) == (4, 2, True)


def test_a_yaml_and_its_json_may_not_disagree(write):
    write(zero(stage=3), "ds.json")
    with pytest.raises(ZeroshardError, match=r"zero_stage` = 2.*contradicts `zero_optimization.stage` = 3"):
        Config.from_file(write("deepspeed_config: {deepspeed_config_file: ds.json, zero_stage: 2}"))


def test_a_path_that_fits_two_files_is_refused(write):
    write(zero(stage=3), "ds.json")
    write(zero(stage=1), "jobs/ds.json")
    with pytest.raises(ZeroshardError, match="could mean"):
        Config.from_file(write("deepspeed_config: {deepspeed_config_file: ds.json}", "jobs/job.yaml"))


@pytest.mark.parametrize(
    ("consecutive", "scales"), [(False, [16, 16, 8, 4, 4, 4, 4, 4, 8]), (True, [16, 16, 16, 8, 8, 8, 8, 8, 16])]
)
def test_the_loss_scale_moves_as_the_fp16_section_says(write, consecutive, scales):
    keys = {"initial_scale_power": 4, "loss_scale_window": 4, "hysteresis": 2, "consecutive_hysteresis": consecutive}
    path = write({"fp16": {"enabled": True, "loss_scale": 0, **keys}})
    assert Config.from_file(path) == Config.from_file(path)
    scaler, weight, seen = Config.from_file(path).loss_scale, torch.zeros(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for gradient in [torch.inf, 1, torch.inf, torch.inf, 1, 1, 1, 1, 1]:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    assert seen == scales


def test_a_key_that_deepspeed_ignores_and_that_resembles_none_of_ours_is_let_through(write):
    config = Config.from_file(write(zero(stage=3) | {"log": {"every": 10}, "run_name": "first"}))

    assert config.stage == 3
    assert "DeepSpeed does not read it either" in str(config.file.account)
