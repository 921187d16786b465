"""For `prepare`: finds the ranks that hold the rest of the model, and checks that they fit.

See docs/guides/parallelism.md.
"""

from __future__ import annotations

import enum
import math
import operator
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from zeroshard import _compat
from zeroshard.api import startup, validation
from zeroshard.api.startup import ConfigSource
from zeroshard.comm import connect
from zeroshard.comm.control.session import Session
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.model_parallel import ModelParallel, agree, all_or_none, fail_together
from zeroshard.config import Config, as_group
from zeroshard.engine.setup.divisions import ranks_in
from zeroshard.errors import ZeroshardError
from zeroshard.memory import raw
from zeroshard.tensor.context import Experts

_PIPELINE_NAMES = ("pp", "pipe")  # how the name of such a dimension begins
_TENSOR_NAMES = ("tp", "tensor")
_MOST_RANKS_SHOWN = 16


class _Holds(enum.Enum):
    """What the ranks along a dimension have."""

    SAME_MODULES = enum.auto()
    STAGES = enum.auto()
    UNKNOWN = enum.auto()  # until their models are compared


class _Dimension(NamedTuple):
    group: dist.ProcessGroup
    holds: _Holds
    source: str  # for errors
    name: str = ""  # in its mesh


class _Model(NamedTuple):
    """What ranks compare, to tell what a dimension holds."""

    layout: str  # a hash of the parameters' names and shapes
    values: str | None  # a hash of all those that are whole and plain. None if the model cannot be a copy


class MeshSetup:
    """Every rank makes one, and calls its methods in their order. Each may block."""

    def __init__(self, model: object, config: ConfigSource, options: dict[str, Any]) -> None:
        """Ranks whose meshes differ would each wait on another group. So they first compare them, on the world's."""
        params = model.named_parameters() if isinstance(model, nn.Module) else ()
        dtensors: dict[str, Any] = {name: param for name, param in params if _compat.is_dtensor(param)}
        dtensors = {name: param for name, param in dtensors.items() if param.device_mesh.get_coordinate() is not None}
        self._meshes = {param.device_mesh: name for name, param in dtensors.items()}
        self._trains_dtensors = any(param.requires_grad for param in dtensors.values())
        self._timeout = startup.timeout_in(config, options)
        self._named = startup.unchecked_option("model_parallel_group", config, options)
        ours = startup.unchecked_option("process_group", config, options)
        given = [each for each in (ours, self._named) if isinstance(each, DeviceMesh) and as_group(each)]
        self._roots = list(dict.fromkeys(map(_compat.root_of, (*given, *self._meshes))))
        self._dimensions: list[_Dimension] = []
        self._problem: str | None = None
        self._world: Session | None = None
        self.sessions: list[Session] = []
        if self._roots and self._roots[0].ndim > 1 and self._roots[0].size() == dist.get_world_size():
            self._world = connect.join(_compat.world(), self._timeout).session
            with self._world.uninterrupted(PREPARING):
                # DTensor's caches may swap its mesh for an equal slice of another, so only a given one is compared.
                self._world.agree(f"{PREPARING} {_in_words(self._roots[0], ours) if given else 'of DTensors'}")

    def connect(self, session: Session) -> None:
        """Fill `sessions`, of which the process group's is the first. A fault is kept for `check`."""
        ours = ranks_in(session.group)
        for dimension in self._candidates(ours):
            ranks = ranks_in(dimension.group)
            taken = [ranks_in(each.group) for each in self._dimensions]
            if any(ranks <= each for each in taken) or len(ranks) == 1:
                continue
            clash = next((each for each in (ours, *taken) if len(ranks & each) > 1), None)
            spanned = len(ranks) * math.prod(map(len, (ours, *taken)))
            if clash is None and spanned <= dist.get_world_size():
                self._dimensions.append(dimension)
            elif dimension.source:
                self._problem = (
                    f"{dimension.source} has ranks {sorted(ranks)}, a group that overlaps ranks "
                    f"{sorted(clash or ours)}. The groups for data, tensor and pipeline parallelism must be different "
                    "dimensions of one mesh."
                )
        if self._world is not None:
            others = [self._world]
        else:
            others = [connect.join(dimension.group, self._timeout).session for dimension in self._dimensions]
        self.sessions = list(dict.fromkeys([session, *others]))

    def _candidates(self, ours: frozenset[int]) -> Iterator[_Dimension]:
        """Whatever says most about a dimension comes first. Those of experts lie within our own ranks."""
        named = [_Dimension(group, _Holds.STAGES, "model_parallel_group") for group in [as_group(self._named)] if group]
        spanned = [
            _Dimension(group, _Holds.SAME_MODULES, f"The mesh of {name}")
            for mesh, name in self._meshes.items()
            for group in mesh.get_all_groups()
            if not ranks_in(group) <= ours
        ]
        spanned.sort(key=lambda dimension: -dimension.group.size())
        # Beside a frozen base, the option says that the plain parameters which train are each rank's own.
        yield from [*spanned, *named] if self._trains_dtensors else [*named, *spanned]
        for root in self._roots:
            for group, name in zip(root.get_all_groups(), root.mesh_dim_names or [""] * root.ndim, strict=True):
                holds = _Holds.STAGES if name.lower().startswith(_PIPELINE_NAMES) else _Holds.UNKNOWN
                yield _Dimension(group, holds, "", name)

    def check(self, device: torch.device) -> None:
        """No other rank is involved."""
        if self._problem is not None:
            raise ZeroshardError(self._problem)
        for mesh, name in self._meshes.items():
            if mesh.device_type != device.type:
                raise ZeroshardError(
                    f"{name} is on a mesh of {mesh.device_type} devices, but the model is to train on {device}. "
                    f'Make the mesh with init_device_mesh("{device.type}", ...).'
                )

    def classify_dimensions(self, model: nn.Module, config: Config) -> ModelParallel | None:
        """Decide what each dimension is, and refuse ranks that should have the same modules and do not."""
        session = self.sessions[0]
        dimensions = self._dimensions
        if self._roots and len(self.sessions) > 1:
            dimensions = self._known_dimensions(model)
        copies = [each.group for each in dimensions if each.holds is _Holds.SAME_MODULES]
        stages = [each.group for each in dimensions if each.holds is _Holds.STAGES]
        is_split = bool(self._roots or config.experts)
        if len(self.sessions) > 1:  # all stages must export in the same way, though only some may have experts
            is_split = agree(self.sessions, PREPARING, is_split, max)
        found = ModelParallel(tuple(self.sessions[1:]), tuple(copies), tuple(stages), is_split)
        if self._roots and len(self.sessions) > 1:
            self._compare(found, validation.describe_across_parts(model, config, session.size))
        if not self._dimensions:
            return None
        fail_together(self.sessions)
        return found

    def _known_dimensions(self, model: nn.Module) -> list[_Dimension]:
        """Ranks with other parameters are stages. Those with the same are copies only if they cannot train apart."""
        session = self.sessions[0]
        unknown = [each for each in self._dimensions if each.holds is _Holds.UNKNOWN]
        is_frozen = not any(param.requires_grad for param in model.parameters())
        may_be_copies = [each for each in unknown if is_frozen or each.name.lower().startswith(_TENSOR_NAMES)]
        own = None
        if unknown and session.rank == 0:
            own = _Model(_hash_of_layout(model), _hash_of_values(model) if may_be_copies else None)
        told = agree(self.sessions[1:], PREPARING, {str(dist.get_rank()): session.agree(PREPARING, own)}, operator.or_)
        known = []
        with all_or_none(self.sessions, PREPARING):
            for dimension in self._dimensions:
                if dimension in unknown:
                    models = {_Model(*told[str(rank)]) for rank in ranks_in(dimension.group)}
                    are_stages = len({each.layout for each in models}) > 1
                    if not are_stages and (len(models) > 1 or dimension not in may_be_copies):
                        raise ZeroshardError(_why_unknown(dimension))
                    dimension = dimension._replace(holds=_Holds.STAGES if are_stages else _Holds.SAME_MODULES)
                known.append(dimension)
        return known

    def _compare(self, found: ModelParallel, description: validation.Description) -> None:
        session = self.sessions[0]
        stage = str(found.stage)
        leads = session.rank == 0 and all(group.rank() == 0 for group in found.tensor_groups)
        own = {stage: [session.name(0), description]} if leads else {}
        name, first = agree(self.sessions, PREPARING, own, operator.or_).get(stage, ("", description))
        with all_or_none(self.sessions, PREPARING):
            if found.tensor_groups:
                validation.compare(description, first, session.name(session.rank), name)


def _in_words(root: DeviceMesh, ours: object) -> str:
    layout: object = root.mesh.tolist()
    if root.size() > _MOST_RANKS_SHOWN:
        layout = f"{tuple(root.shape)}, with the checksum {zlib.crc32(str(layout).encode())}"
    over = f" over {ours.mesh_dim_names[0]!r}" if isinstance(ours, DeviceMesh) and ours.mesh_dim_names else ""
    return f"on the mesh {layout}{over}"


def _hash_of_layout(model: nn.Module) -> str:
    return xxhash.xxh3_128_hexdigest(ascii([(name, param.shape) for name, param in model.named_parameters()]).encode())


def _hash_of_values(model: nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for param in model.parameters():
        if type(param) is nn.Parameter and not param.is_meta and param.layout == torch.strided and param.numel():
            values = param.detach().cpu().contiguous()
            digest.update(raw.bytes_of(values))
    return digest.hexdigest()


def _why_unknown(dimension: _Dimension) -> str:
    name = repr(dimension.name) if dimension.name else "a dimension"
    return (
        f"Ranks {sorted(ranks_in(dimension.group))}, along {name} of the mesh, have parameters of the same names and "
        "shapes, but lie outside the process group, so they would train apart. If they are replicas, flatten the "
        'dimensions into one, as in process_group=mesh["dp_replicate", "dp_shard"]._flatten(), and pass '
        'shard_size=mesh["dp_shard"].size(). If they hold different parts of one model, pass their dimension as '
        "`model_parallel_group`. If they are meant to train apart, pass a process group that is of no larger mesh."
    )


def experts_in(group: dist.ProcessGroup, session: Session) -> tuple[Experts, tuple[int, ...]]:
    """With the session's ranks that have the same experts as this one. Every rank calls this, and it blocks."""
    ranks = dist.get_process_group_ranks(group)
    told = session.collect(PREPARING, [group.rank(), zlib.crc32(str(ranks).encode())])
    with session.all_or_none(PREPARING):
        for other in map(session.world_ranks.index, ranks):
            if told[other][1] != told[session.rank][1]:
                raise ZeroshardError(
                    f"{session.name(session.rank)} divides its experts between ranks {ranks}, but "
                    f"{session.name(other)} has another group, which overlaps that. Use one dimension of one "
                    "mesh on every rank."
                )
    places = [place for place, _ in told]
    replicas = tuple(rank for rank, place in enumerate(places) if place == group.rank())
    return Experts(group.rank(), [places.index(place) for place in range(group.size())]), replicas
