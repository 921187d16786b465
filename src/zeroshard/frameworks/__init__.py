"""The core's interface for the integrations. Besides the public API, these names are all that they may use of it.

They take and give models, optimizers and configs, and never an engine, a bucket or a session. Nothing here imports a
framework, and none of it is for users.
"""

from zeroshard.api.autotp import mesh_for_loaders
from zeroshard.api.autotp import size_for as tp_size
from zeroshard.api.breakdowns import SETTINGS as BREAKDOWN_SETTINGS
from zeroshard.api.breakdowns import numbers_if_asked as breakdown_numbers
from zeroshard.api.float8 import layers_of as fp8_layers_of
from zeroshard.api.float8 import without_all_gather as without_fp8_all_gather
from zeroshard.checkpoint.exporting import export_checkpoint, weights_in
from zeroshard.checkpoint.files import StrPath
from zeroshard.checkpoint.loading import load_as
from zeroshard.checkpoint.opening import LATEST, SHARDS
from zeroshard.checkpoint.opening import newest as newest_checkpoint
from zeroshard.checkpoint.weights import MAX_SHARD_SIZE
from zeroshard.comm.connect import start_process_group
from zeroshard.engine.setup.staging import is_building
from zeroshard.frameworks.buffers import SharedBuffers, accumulating, share_buffers, share_buffers_at_each_call
from zeroshard.frameworks.gradients import HeldGradients, give_zeros_to_the_unused, gradient_of
from zeroshard.frameworks.loading import build_sharded, config_of_sharded_init, connect, whole_for_an_edit
from zeroshard.frameworks.preparing import (
    config_of,
    is_prepared,
    lacks_masters,
    offload_states,
    optimizers_of,
    prepare_once,
    process_group_of,
    release_cached_weights,
    reload_states,
    replace_method,
    weight_bytes,
)
from zeroshard.frameworks.saving import (
    can_save_sharded,
    checkpoint_state,
    dtype_before_masters,
    host_state,
    is_divided,
    joined_state,
    write_latest,
)
from zeroshard.frameworks.together import all_have_come, all_or_none
from zeroshard.optim.adoption import adopt
from zeroshard.tensor.sharded import ShardedParameter, original_class

__all__ = [  # noqa: RUF022 (in groups)
    # Preparing a model, and what it then has
    "prepare_once",
    "is_prepared",
    "lacks_masters",
    "config_of",
    "process_group_of",
    "optimizers_of",
    "weight_bytes",
    "release_cached_weights",
    "offload_states",
    "reload_states",
    "replace_method",
    "adopt",
    "ShardedParameter",
    "original_class",
    "tp_size",
    "fp8_layers_of",
    "without_fp8_all_gather",
    "mesh_for_loaders",
    "BREAKDOWN_SETTINGS",
    "breakdown_numbers",
    # Reaching the other ranks
    "start_process_group",
    "connect",
    "all_have_come",
    "all_or_none",
    # Building a model sharded
    "build_sharded",
    "config_of_sharded_init",
    "whole_for_an_edit",
    "is_building",
    # DDP's and DeepSpeed's rules within a step
    "SharedBuffers",
    "share_buffers",
    "share_buffers_at_each_call",
    "accumulating",
    "HeldGradients",
    "gradient_of",
    "give_zeros_to_the_unused",
    # Saving and loading
    "host_state",
    "is_divided",
    "joined_state",
    "checkpoint_state",
    "can_save_sharded",
    "dtype_before_masters",
    "write_latest",
    "SHARDS",
    "LATEST",
    "newest_checkpoint",
    "load_as",
    "weights_in",
    "export_checkpoint",
    "MAX_SHARD_SIZE",
    "StrPath",
]
