"""The model of a GPU that turns any template's work into a price in seconds.

A launch takes as long as its busiest processor. That processor is limited by whichever is slowest:
memory, the issue of instructions, the load/store unit, the tensor cores, or its blocks' own chains
of waits, of which only as many overlap as there are blocks resident.

The figures are an H100's, from its data sheet and from published microbenchmarks. They are stated
for one processor and one cycle, in which form they differ little between recent GPUs.
"""

from __future__ import annotations

from typing import NamedTuple

from fusetir.backends.gpu.device import Device
from fusetir.codegen.dialect import CUDA_WARP
from fusetir.partition.backend import LaunchConfig

CYCLES_PER_SECOND = 1.8e9
LAUNCH_SECONDS = 1.5e-6
"""From the end of one kernel to the start of the next."""
CALL_SECONDS = 2e-6
"""For TVM's virtual machine to find room for a function's results, check its arguments and call it.
The two launches of a split share one call."""

# Bytes in a cycle, for each processor.
MEMORY_RATE = 15
"""3.35 TB/s, shared evenly."""
CACHE_RATE = 21
"""From the second-level cache, when all processors read lines of their own."""
SHARED_LINE_RATE = 32
"""The same when they read the same lines, as the tiles of a product do."""
PORT_RATE = 64
"""The most that one processor can draw, however idle the others are."""

# Cycles.
MEMORY_LATENCY = 1000
"""Under load. An idle GPU answers in about 600."""
CACHE_LATENCY = 280
EXCHANGE_LATENCY = 30
"""Of a shuffle, a barrier or a read of shared memory."""
BLOCK_START = 500
"""From the end of a block to the start of the one that takes its place."""
INSTRUCTION_LATENCY = 2
"""For a warp by itself: a result takes 4 cycles, and about two are under way at a time."""
MULTIPLY_CYCLES = 6.4
"""For which one 16x8x16 `mma` holds a tensor core."""

# What one processor holds.
SCHEDULERS = 4
"""Each issues one warp's instruction in a cycle, and has one tensor core."""
REGISTERS = 65536
THREADS = 2048
BLOCKS = 32
SHARED_BYTES = 228 << 10
SHARED_BYTES_RESERVED = 1 << 10
"""For each block."""
HALF_OF_SHARED_BYTES = SHARED_BYTES // 2 - SHARED_BYTES_RESERVED

LINE_BYTES = 128
"""What the load/store unit serves in one cycle."""
BANKS = 32
"""Of shared memory."""
SECTOR_BYTES = 32
"""The least that the caches and memory move."""
FIRST_LEVEL_BYTES = 64 << 10
"""A tensor up to this size stays in a processor's own cache while others stream through."""

# Limits are combined as norms of these orders. A maximum would mean that they overlap perfectly,
# and a sum that they never do.
UNITS_OVERLAP = 5
"""Queues stand between the units, so two equal limits take only a seventh longer than one."""
LOCKSTEP_OVERLAP = 2
"""In one short wave all blocks load, then all compute, then all store: little overlaps."""
WAITS_OVERLAP = 3
"""Resident blocks start together and tend to wait together: a quarter longer."""
TAIL = 1 / 4
"""Of a block's life. The last block starts on average half a life before the end, and the processor
is on average half empty from then on."""


class Work(NamedTuple):
    """What one thread does."""

    instructions: float = 0
    lines: float = 0
    """Cycles of the load/store unit, which serves the thread's whole warp."""
    cached_bytes: float = 0
    """Exchanged with the second-level cache."""
    multiplies: float = 0
    """Instructions for the tensor cores."""
    multiply_adds: float = 0
    """Those of its instructions that update a tile of totals, and so wait for no other."""
    waits: float = 0
    """Times that it has nothing to do until memory answers."""
    prefetches: float = 0
    """Round trips to memory, one after another, during which it goes on working."""
    prefetched_bytes: float = 0
    """What those trips must bring, since a trip ends only when its last byte is there."""
    exchanges: float = 0
    """Times that it waits for other threads."""

    def plus(self, other: Work, times: float = 1) -> Work:
        return Work(*[ours + theirs * times for ours, theirs in zip(self, other, strict=True)])


def price(
    launch: LaunchConfig,
    work: Work,
    device: Device,
    *,
    registers: int,
    memory_bytes: int,
    shares_lines: bool = False,
) -> float:
    """The seconds that a launch takes, if each thread does `work` and needs `registers`."""
    threads = launch.threads[0] * launch.threads[1]
    warps = -(-threads // CUDA_WARP)
    blocks = -(-max(launch.blocks, 1) // device.processors)
    busy = max(launch.blocks, 1) / blocks / device.processors
    from_memory = memory_bytes / max(launch.blocks, 1)
    from_cache = max(work.cached_bytes * threads, from_memory, 1)
    cache_rate = SHARED_LINE_RATE if shares_lines else CACHE_RATE
    transfer = max(
        from_memory / min(MEMORY_RATE / busy, PORT_RATE),
        from_cache / min(cache_rate / busy, PORT_RATE),
    )
    waves = -(-blocks // resident_blocks(launch, registers))
    in_lockstep = waves == 1 and work.waits + work.prefetches <= 2
    throughput = blocks * _norm(
        LOCKSTEP_OVERLAP if in_lockstep else UNITS_OVERLAP,
        transfer,
        warps * work.instructions / SCHEDULERS,
        warps * work.lines,
        warps * work.multiplies * MULTIPLY_CYCLES / SCHEDULERS,
    )

    # A thread waits for the slowest of its loads, which misses the cache even if most of them hit.
    misses = (1 + from_memory / from_cache) / 2
    latency = CACHE_LATENCY + (MEMORY_LATENCY - CACHE_LATENCY) * misses
    own = (work.instructions - work.multiply_adds) * INSTRUCTION_LATENCY + work.multiply_adds
    own += work.multiplies * MULTIPLY_CYCLES
    own += work.lines + work.exchanges * EXCHANGE_LATENCY
    ahead = work.prefetches * latency + transfer * work.prefetched_bytes * threads / from_cache
    chain = work.waits * latency + max(ahead, own)
    # Nothing overlaps the first wait of all, and little overlaps the chains of the last blocks.
    exposed = min(work.waits, 1) * latency
    exposed += TAIL * (chain - exposed) if waves > 1 else 0
    chains = waves * chain + (waves - 1) * BLOCK_START
    cycles = exposed + _norm(WAITS_OVERLAP, throughput, chains - exposed)
    return LAUNCH_SECONDS + cycles / CYCLES_PER_SECOND


def resident_blocks(launch: LaunchConfig, registers: int) -> int:
    """How many blocks a processor holds at once."""
    threads = max(launch.threads[0] * launch.threads[1], CUDA_WARP)
    by_memory = SHARED_BYTES // (launch.shared_bytes + SHARED_BYTES_RESERVED)
    return max(min(BLOCKS, THREADS // threads, REGISTERS // (threads * registers), by_memory), 1)


def _norm(order: float, *limits: float) -> float:
    return sum(limit**order for limit in limits) ** (1 / order)
