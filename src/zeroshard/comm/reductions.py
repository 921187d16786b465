"""Sums a bucket's gradients over the ranks of an accelerator job, by the route that sends the least between hosts."""

# Note [Routes of a reduction]
# NCCL sums in the dtype that it sends. So a reduce-scatter of 16-bit gradients must send fp32, to sum in fp32. An
# all-to-all can send 16 or 8 bits, and leave the sum to the shard's owner. But it crosses the network once for each
# GPU, where a ring does so once for each host, and within a host it takes gigabytes of buffers. So:
#
#   RING         A reduce-scatter in the dtype of the sum. It is for one host, and where fewer bits would gain nothing.
#   ALL_TO_ALL   For one rank on each host, and for `compress_traffic` within one host.
#   BY_HOST      A reduce-scatter in fp32 within each host. Its result is rounded to 16 or 8 bits, and goes by an
#                all-to-all between the ranks that have the same place on their hosts.
#
# With `shard_size`, the replicas then sum their shards. Between hosts they do so in 16 bits too: an all-to-all, a sum
# in fp32, and an all-gather of that sum, rounded. So a value is rounded at most three times, where a 16-bit ring rounds
# it at each hop. The choice goes by the ranks' hosts and never by a measured speed, so that results can be reproduced.

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from zeroshard import _compat
from zeroshard.comm.launcher import Launcher, Transfer
from zeroshard.comm.mesh import Mesh, Ranks
from zeroshard.comm.packing import Flat, Packing
from zeroshard.comm.transport import BucketTraffic, Commit, Received, ReplicaSum, Terms, headroom_of
from zeroshard.comm.warm_up import Use
from zeroshard.kernels.formats import SIGNED
from zeroshard.layout.splits import CACHE_LINE

_BACKWARD = "backward"


class _Route(enum.Enum):
    """See Note [Routes of a reduction]."""

    RING = enum.auto()
    ALL_TO_ALL = enum.auto()
    BY_HOST = enum.auto()


class _Stage(NamedTuple):
    """The latest collective of a reduction, and what it will have brought."""

    transfer: Transfer
    ranks: Ranks  # that take part in it
    terms: torch.Tensor  # of this rank's shard, a row for each. They are compact records if their dtype is uint8
    headroom: int  # by which they have been divided, to stay finite in fp16


class Reductions:
    """One model's. Every rank makes the same calls in the same order, and none blocks unless the backend is gloo.

    Args:
        summing: Gives the dtype in which gradients of some dtype are summed, and the headroom for that.
    """

    def __init__(
        self, launcher: Launcher, mesh: Mesh, summing: Callable[[torch.dtype], tuple[torch.dtype, int]]
    ) -> None:
        self._launcher = launcher
        self._mesh = mesh
        self._summing = summing
        self._is_gloo = bool({mesh.shard_ranks, mesh.replica_ranks} & launcher.on_gloo)
        self._has_one_rank_a_host = not launcher.share_a_host(mesh.shard_ranks)
        self._replicas_are_apart = mesh.shard_size > 1 and not launcher.share_a_host(mesh.replica_ranks)
        # The shard ranks on this rank's host, and those that have its place on each host. `connect` may set them.
        self._by_host: tuple[Ranks, Ranks] | None = None
        # Zeros for any gap in a bucket. Gradients may be up to four times as wide as the dtype that it is aligned for.
        self._padding = torch.zeros(4 * CACHE_LINE * (mesh.shard_size + 1), dtype=torch.uint8, device=launcher.device)

    def connect(self, buckets: Sequence[BucketTraffic]) -> list[Use]:
        """Make the communicators that these buckets' reductions need, and list their collectives."""
        mesh = self._mesh
        if not self._is_gloo and any(each.is_compressed or self._is_widened(each.dtype) for each in buckets):
            self._by_host = self._launcher.connect_by_host(mesh.shard_ranks)

        uses = []
        for bucket in (each for each in buckets if each.is_trained):
            sum_dtype, _ = self._summing(bucket.dtype)
            route = self._route(bucket.dtype, bucket.is_compressed)
            if route is _Route.RING:
                uses.append(Use(_compat.reduce_scatter, mesh.shard_ranks, bucket.length, sum_dtype))
            elif route is _Route.ALL_TO_ALL:
                uses.append(Use(_compat.all_to_all, mesh.shard_ranks, bucket.length, bucket.dtype))
            elif self._by_host is not None:
                within, across = self._by_host
                uses.append(Use(_compat.reduce_scatter, within, bucket.length * len(across)))
                uses.append(Use(_compat.all_to_all, across, bucket.length, bucket.dtype))
            if self._replicas_send_16_bits(bucket.dtype):
                for collective in (_compat.all_to_all, _compat.all_gather):
                    uses.append(Use(collective, mesh.replica_ranks, self._replicas_part(bucket.length), bucket.dtype))
            else:
                uses.append(Use(_compat.all_reduce, mesh.replica_ranks, bucket.length, sum_dtype))
        return uses

    def _is_widened(self, dtype: torch.dtype) -> bool:
        """Say whether these are 16-bit gradients that are summed in fp32."""
        return dtype.itemsize == 2 and self._summing(dtype)[0] == torch.float32

    def _route(self, dtype: torch.dtype, is_compressed: bool) -> _Route:
        if self._mesh.shard_size == 1:
            return _Route.RING
        if self._by_host is not None and (is_compressed or self._is_widened(dtype)):
            return _Route.BY_HOST
        if is_compressed or self._is_gloo or (self._has_one_rank_a_host and self._is_widened(dtype)):
            return _Route.ALL_TO_ALL
        return _Route.RING

    def _replicas_send_16_bits(self, dtype: torch.dtype) -> bool:
        return self._replicas_are_apart and not self._is_gloo and self._is_widened(dtype)

    def _replicas_part(self, length: int) -> int:
        """Return how many elements of a shard each replica sums."""
        return -(-length // (len(self._mesh.replica_ranks) * CACHE_LINE)) * CACHE_LINE

    # A reduction

    def start(
        self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, commit: Commit, replicas: ReplicaSum
    ) -> Transfer:
        """Launch a bucket's reduction, and empty `grads`. A wait for the transfer queues the call of `commit`."""
        mesh = self._mesh
        outbound = self._launcher.outbound
        compresses = packing.is_compressed and self._launcher.has_all_to_all
        route = self._route(dtype, compresses)
        if route is _Route.BY_HOST:
            stage = self._by_hosts(packing, grads, dtype, compresses)
        else:
            stage = self._in_one_collective(packing, grads, dtype, compresses, route)
        sum_dtype = torch.float32 if compresses else self._summing(dtype)[0]
        if len(mesh.replica_ranks) > 1 and not replicas.is_skipped:
            stage = self._over_replicas(stage, packing, dtype, sum_dtype, replicas)
        arrived = stage.transfer.event
        terms = stage.terms
        headroom = stage.headroom

        def commit_terms() -> torch.Event | None:
            """Queue the sum on `outbound`. The reducer's wait calls this: at the next bucket, or when backward ends."""
            with outbound.after(arrived or outbound.mark_current()):  # gloo has made this stream wait
                total = terms
                if terms.dtype == torch.uint8:
                    total = packing.kernels.sum_records(terms)[None]
                if sum_dtype.itemsize == 2:
                    total = total.sum(0, keepdim=True).float().mul_(headroom)
                elif headroom > 1:
                    total = total.sum(0, keepdim=True, dtype=sum_dtype).mul_(headroom)
                commit(mesh.shard_rank * packing.length, total)
            return outbound.end()

        stage.transfer.then = commit_terms
        return stage.transfer

    def _in_one_collective(
        self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, compresses: bool, route: _Route
    ) -> _Stage:
        """Launch the sum over the shard ranks as a reduce-scatter, or as an all-to-all."""
        mesh = self._mesh
        sum_dtype, headroom = (torch.float32, 1) if compresses else self._summing(dtype)
        is_summed_on_the_way = route is _Route.RING or sum_dtype.itemsize == 2
        sent = self._pack(packing, grads, sum_dtype if is_summed_on_the_way else dtype)
        if headroom > 1:
            sent.div_(headroom)
        if compresses:
            sent = packing.kernels.encode(SIGNED, sent, noise=packing.noise(mesh.ranks.index(mesh.rank)))

        # A reduce-scatter works in place, so with either collective a bucket in 16 bits takes 4 bytes an element.
        if route is _Route.RING:
            collective: Callable[..., object] = _compat.reduce_scatter
            terms = sent.view(mesh.shard_size, -1).narrow(0, mesh.shard_rank, 1)
        else:
            collective = _compat.all_to_all
            terms = torch.empty_like(sent).view(mesh.shard_size, -1)
        ready = self._launcher.outbound.mark_current()
        transfer = self._launcher.launch(mesh.shard_ranks, collective, (terms.view(-1), sent), ready, sent.nbytes)
        return _Stage(transfer, mesh.shard_ranks, terms, headroom)

    def _by_hosts(self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, compresses: bool) -> _Stage:
        """Launch the sum within this rank's host, and then the exchange of the hosts' sums."""
        assert self._by_host is not None
        launcher = self._launcher
        mesh = self._mesh
        within, across = self._by_host
        place = within.index(mesh.rank)
        length = packing.length
        headroom = 1 if compresses else headroom_of(dtype, len(within))

        packed = self._pack(packing, grads, dtype)
        wide = packed.new_empty(len(within), len(across), length, dtype=torch.float32)
        if compresses:
            sent = packed.new_empty(len(across), SIGNED.nbytes(length), dtype=torch.uint8)
        else:
            sent = packed.new_empty(len(across), length)
        terms = torch.empty_like(sent)

        # Each rank of the host sums the shards of the ranks that have its place, so those must lie together.
        stream = launcher.stream_of(within)
        with stream.after(stream.mark_current()):
            wide.copy_(packed.view(len(across), len(within), length).transpose(0, 1))
        own = wide[place]
        first = launcher.launch(
            within, _compat.reduce_scatter, (own.view(-1), wide.view(-1)), stream.end(), wide.nbytes
        )
        with stream.after(None):
            if compresses:
                # The noise goes by the host and by the place in the tensor, so that tensor-parallel peers round alike.
                noise = packing.noise(mesh.ranks.index(within[0]))
                for host, (values, records) in enumerate(zip(own, sent, strict=True)):
                    packing.kernels.encode(SIGNED, values, records, noise.after((host * len(within) + place) * length))
            else:
                torch.mul(own, 1 / headroom, out=sent)
        first.event = stream.end()
        first.holds = packed, wide

        transfer = launcher.launch(
            across, _compat.all_to_all, (terms.view(-1), sent.view(-1)), first.event, sent.nbytes
        )
        transfer.first_stage = first
        return _Stage(transfer, across, terms, headroom)

    def _over_replicas(
        self, stage: _Stage, packing: Packing, dtype: torch.dtype, sum_dtype: torch.dtype, replicas: ReplicaSum
    ) -> _Stage:
        """Launch the sum between the ranks that hold the same shard, behind the sum over the shard ranks."""
        launcher = self._launcher
        mesh = self._mesh
        ranks = mesh.replica_ranks
        within, _, terms, headroom = stage
        length = packing.length
        if mesh.shard_size == 1 and terms.dtype == sum_dtype:  # nothing has been launched, so the sum can be in place
            transfer = launcher.launch(ranks, _compat.all_reduce, (terms.view(-1),), within.event, 2 * terms.nbytes)
            return _Stage(transfer, ranks, terms, headroom)

        # The shard goes into a buffer of its own, so that the whole bucket's is free for the next reduction meanwhile.
        in_16_bits = self._replicas_send_16_bits(dtype)
        if in_16_bits:
            sent = terms.new_empty(len(ranks), self._replicas_part(length), dtype=dtype)
            received = torch.empty_like(sent)
        else:
            sent = terms.new_empty(1, length, dtype=sum_dtype)
        shard = sent.view(1, -1)[:, :length]
        # Each set of shard ranks has taken its own route, so the replicas need a headroom in common.
        in_common = headroom if sum_dtype.itemsize == 2 else 1
        if in_16_bits:
            in_common = headroom_of(dtype, mesh.shard_size)
        within.wait_for_gloo(_BACKWARD)
        stream = launcher.stream_of(stage.ranks)
        with stream.after(stream.mark_current()):
            total = packing.kernels.sum_records(terms)[None] if terms.dtype == torch.uint8 else terms
            wide = torch.promote_types(sum_dtype, torch.float32)
            if len(total) > 1:
                total = total.sum(0, keepdim=True, dtype=wide)
            if replicas.earlier is not None:
                total = torch.add(total, replicas.earlier, alpha=replicas.weight / headroom)
            torch.mul(total, headroom / in_common, out=shard)
        within.event = ready = stream.end()

        if in_16_bits:
            in_common *= headroom_of(dtype, len(ranks))
            launcher.launch(ranks, _compat.all_to_all, (received.view(-1), sent.view(-1)), ready, sent.nbytes)
            own = sent[ranks.index(mesh.rank)]
            stream = launcher.stream_of(ranks)
            with stream.after(None):
                torch.mul(received.sum(0, dtype=sum_dtype), 1 / headroom_of(dtype, len(ranks)), out=own)
            transfer = launcher.launch(ranks, _compat.all_gather, (sent.view(-1), own), stream.end(), sent.nbytes)
            transfer.holds = sent, received
        else:
            transfer = launcher.launch(ranks, _compat.all_reduce, (sent.view(-1),), ready, 2 * sent.nbytes)
        transfer.first_stage = within.first_stage or within
        transfer.holds = transfer.holds, replicas.earlier, within.first_stage and within.holds
        return _Stage(transfer, ranks, shard, in_common)

    def _pack(self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype) -> torch.Tensor:
        """Copy a bucket's gradients into one flat tensor of `dtype`, with one call. Empty the list, to free them."""
        numel = packing.length * self._mesh.shard_size
        flat = torch.empty(numel, dtype=dtype, device=self._launcher.device)
        present = [grad for grad in grads if grad is not None]
        is_present = [grad is not None for grad in grads]
        grads.clear()
        if not all(is_present) or any(grad.dtype != present[0].dtype for grad in present):
            places = [flat.narrow(0, split.offset, split.numel) for split in packing.splits]
            flat.zero_()
            if present:
                torch._foreach_copy_(list(itertools.compress(places, is_present)), [grad[:] for grad in present])
            return flat

        ends = [*(split.offset for split in packing.splits[1:]), numel]
        pieces = []
        for grad, split, end in zip(present, packing.splits, ends, strict=True):
            pieces.append(grad if isinstance(grad, torch.Tensor) else grad[:])
            if gap := end - split.offset - split.numel:
                pieces.append(self._padding.view(grad.dtype)[:gap])
        if present[0].dtype == dtype:
            return torch.cat(pieces, out=flat)
        # On a GPU, `cat` would convert with a launch for each piece.
        torch._foreach_copy_(flat.split([piece.numel() for piece in pieces]), pieces)
        return flat

    def start_with_zeros(self, packing: Packing, dtype: torch.dtype, skips_replicas: bool) -> Received:
        """Launch a reduction to which this rank adds nothing, and keep what it brings, for a `commit` to come."""
        outbound = self._launcher.outbound
        kept: list[tuple[int, torch.Tensor]] = []

        def keep(offset: int, terms: Terms) -> None:
            """Copy the terms out of the whole bucket's buffer, with kernels that every step has loaded."""
            assert isinstance(terms, torch.Tensor)
            wide = torch.promote_types(terms.dtype, torch.float32)
            total = terms.sum(0, keepdim=True, dtype=wide) if len(terms) > 1 else terms.to(wide, copy=True)
            kept.append((offset, total))

        self.start(packing, [None] * len(packing.splits), dtype, keep, ReplicaSum(skips_replicas)).wait(_BACKWARD)
        arrived = outbound.end()

        def hand_over(commit: Commit) -> Transfer:
            ready = outbound.mark_current()

            def commit_terms() -> torch.Event | None:
                with outbound.after(ready):
                    commit(*kept.pop())
                return outbound.end()

            return Transfer(self._launcher.session, arrived, None, then=commit_terms)

        return hand_over
