"""Price kernels, copies and collectives on hosts of eight H100s. README.md gives the assumptions and their sources."""

import math

from runtime import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BLAS, COPY, KERNEL, RECORD, WAIT

GPUS_A_HOST = 8
FLOPS = 650e12
# In bytes a second. A NIC of 400 Gb/s reaches 46 GB/s in nccl-tests issue 290.
MEMORY, PCIE, NVLINK, NIC = 2.6e12, 50e9, 360e9, 46e9
NIC_GBITS = 400
# The host blocks once a stream has this many launches pending.
QUEUE = 1024
SECONDS_BETWEEN_KERNELS = 2e-6
# The host's time within CUDA's and NCCL's own libraries, which the null runtime skips. These are assumed.
CALL_SECONDS = {KERNEL: 3e-6, BLAS: 10e-6, COPY: 4e-6, RECORD: 1e-6, WAIT: 1e-6}
COLLECTIVE_CALL_SECONDS = 25e-6
# A ring under NCCL's protocols LL, LL128 and Simple, from its src/graph/tuning.cc: the microseconds to start, for a hop
# within a host and for a hop between hosts, and the share of the bandwidth that it reaches.
PROTOCOLS = ((6.6, 0.6, 2.7, 0.1), (14, 1.9, 4.0, 0.92), (8.4, 3.4, 14, 1))


def host_bandwidth(nic_gbits):
    """Return the bytes a second of all of a host's NICs, of which it has one for each GPU."""
    return GPUS_A_HOST * nic_gbits * NIC / NIC_GBITS


def call_seconds(kind):
    return COLLECTIVE_CALL_SECONDS if kind >= ALL_GATHER else CALL_SECONDS.get(kind, 0)


def kernel_seconds(nbytes, flops):
    return max(nbytes / MEMORY, flops / FLOPS)


def copy_seconds(nbytes, crosses_to_the_host):
    return nbytes / PCIE if crosses_to_the_host else 2 * nbytes / MEMORY


def exchange_seconds(world):
    """Return the time in which all hosts agree over gloo, once the last has come."""
    return 0.5e-3 if world <= GPUS_A_HOST else 3e-3


def collective_seconds(kind, nbytes, ranks, world, host_bandwidth):
    """Return the time of a collective on a buffer of `nbytes` in all, among `ranks` of the job's `world`."""
    is_of_replicas = ranks not in (world, GPUS_A_HOST)  # such a communicator has one rank on each host
    local = 1 if is_of_replicas else min(ranks, GPUS_A_HOST)
    hosts, network = ranks // local, host_bandwidth * local / GPUS_A_HOST

    if kind == ALL_TO_ALL:  # each rank's data crosses the network by itself, on one NIC: nccl-tests issue 267
        within = nbytes * (local - 1) / ranks / NVLINK
        across = nbytes * (ranks - local) / ranks / (network / local)
        return 20e-6 + 1e-6 * ranks + max(within, across)

    bus = NVLINK if hosts == 1 else min(NVLINK, network)
    passes = 2 if kind == ALL_REDUCE else 1

    def ring(start, near, far, share):
        hops = ((ranks - hosts) * near + (hosts - 1) * far) * 1e-6
        return start * 1e-6 + passes * (hops + nbytes * (ranks - 1) / ranks / (bus * share))

    seconds = min(ring(*protocol) for protocol in PROTOCOLS)
    if kind == ALL_REDUCE:  # a small one is faster up and down a tree, under LL
        tree = (6.8 + 2 * ((local - 1) * 0.6 + math.log2(hosts) * 5)) * 1e-6 + 2 * nbytes / (0.1 * bus)
        return min(seconds, tree)
    return seconds
