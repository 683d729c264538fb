"""How many blocks of a kernel fit on one multiprocessor."""

import math
from functools import lru_cache
from typing import NamedTuple

from gpubin.io.units import counted
from gpubin.model import Kernel, Occupancy
from gpubin.vendors.nvidia.targets import home_gpu, number
from gpubin.vendors.tables import gpu_table

_ASSUMED_BLOCK = 256
_LARGEST_BLOCK = 1024
_WARP = 32
_REGISTER_FILE = 65536
# A warp gets registers in units of 256, which is 8 for each thread.
_REGISTER_STEP = 8
_MOST_REGISTERS = 256


class _Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared_kib: int
    block_kib: int
    reserved: int = 1024
    granule: int = 128
    partitions: int = 4
    barriers: int | None = None


class _BlockNeeds(NamedTuple):
    threads: int
    registers: int
    shared: int
    barriers: int


def occupancy(kernel: Kernel, target: str, block: int | None, dynamic_shared: int) -> Occupancy | None:
    multiprocessor, static = _multiprocessor(target), _static_shared(kernel, target)
    if multiprocessor is None or kernel.registers is None or static is None:
        return None
    required = math.prod(kernel.required_threads) if kernel.required_threads else None
    known = block or required or kernel.max_threads
    needs = _BlockNeeds(known or _ASSUMED_BLOCK, kernel.registers, static + dynamic_shared, kernel.barriers or 0)
    allowed = range(required or 1, min(required or kernel.max_threads or _LARGEST_BLOCK, _LARGEST_BLOCK) + 1)
    return _occupancy(multiprocessor, needs, allowed, not known)


@lru_cache(maxsize=256)
def _multiprocessor(target: str) -> _Multiprocessor | None:
    limits = gpu_table("nvidia", "multiprocessors")["capabilities"].get(home_gpu(target))
    return _Multiprocessor(**limits) if limits and target.startswith("sm_") else None


def _static_shared(kernel: Kernel, target: str) -> int | None:
    if kernel.static_shared_bytes is not None or kernel.shared_bytes is None:
        return kernel.static_shared_bytes
    # From sm_90 on, the linker counts the reserved bytes in.
    includes_reserved = kernel.shared_bytes >= 1024 and number(home_gpu(target)) >= 90
    return kernel.shared_bytes - 1024 * includes_reserved


@lru_cache(maxsize=1 << 14)
def _occupancy(sm: _Multiprocessor, needs: _BlockNeeds, allowed: range, assumed: bool) -> Occupancy:
    hint: str | None
    if needs.threads in allowed:
        limits = _limits(sm, needs)
        blocks = min(limits.values())
        limited_by = tuple(name for name, limit in limits.items() if limit == blocks)
        hint = _smaller_needs(sm, needs, limited_by, blocks + 1) or _other_block(sm, needs, allowed)
    else:
        blocks, limited_by = 0, ("warps",)
        hint = f"it launches only with {'exactly' if allowed.start > 1 else 'at most'} {allowed.stop - 1:,} threads"
    return Occupancy(
        fraction=blocks * _warps(needs) / sm.warps,
        limited_by=limited_by,
        block=needs.threads,
        block_assumed=assumed,
        blocks_per_sm=blocks,
        hint=hint,
    )


def _warps(needs: _BlockNeeds) -> int:
    return -(-needs.threads // _WARP)


def _limits(sm: _Multiprocessor, needs: _BlockNeeds) -> dict[str, int]:
    """The number of blocks that each resource has room for."""
    limits, warps = {}, _warps(needs)
    if needs.registers:
        per_warp = -(-needs.registers // _REGISTER_STEP) * _REGISTER_STEP * _WARP
        # A block must fit in four partitions even on 6.0, which has two, so that it runs on every Pascal.
        launches = needs.registers <= _MOST_REGISTERS and _REGISTER_FILE // 4 // per_warp * 4 >= warps
        limits["registers"] = _REGISTER_FILE // sm.partitions // per_warp * sm.partitions // warps if launches else 0
    if taken := -(-(needs.shared + sm.reserved) // sm.granule) * sm.granule:
        limits["shared"] = sm.shared_kib * 1024 // taken if needs.shared <= sm.block_kib * 1024 else 0
    limits |= {"warps": sm.warps // warps, "blocks": sm.blocks}
    if sm.barriers and needs.barriers:
        limits["barriers"] = sm.barriers // needs.barriers
    return limits


def _blocks(sm: _Multiprocessor, needs: _BlockNeeds) -> int:
    return min(_limits(sm, needs).values())


def _smaller_needs(sm: _Multiprocessor, needs: _BlockNeeds, limited_by: tuple[str, ...], wanted: int) -> str | None:
    """What to give up so that `wanted` blocks fit, if anything will do."""
    if "warps" in limited_by or "blocks" in limited_by:
        return None
    less, changes = needs, []
    if "registers" in limited_by:
        counts = range(_MOST_REGISTERS, 0, -_REGISTER_STEP)
        fitting = (each for each in counts if _limits(sm, needs._replace(registers=each))["registers"] >= wanted)
        less = less._replace(registers=next(fitting))
        changes.append(counted(needs.registers - less.registers, "fewer register"))
    if "shared" in limited_by:
        room = sm.shared_kib * 1024 // wanted // sm.granule * sm.granule - sm.reserved
        less = less._replace(shared=min(room, sm.block_kib * 1024))
        changes.append(counted(needs.shared - less.shared, "fewer shared byte"))
    if "barriers" in limited_by and sm.barriers:
        less = less._replace(barriers=sm.barriers // wanted)
        changes.append(counted(needs.barriers - less.barriers, "fewer barrier"))
    return f"{' and '.join(changes)}: {counted(_blocks(sm, less), 'block')}"


def _other_block(sm: _Multiprocessor, needs: _BlockNeeds, allowed: range) -> str | None:
    """The nearest block size that keeps more warps resident."""
    resident = _blocks(sm, needs) * _warps(needs)
    if resident == sm.warps:
        return None
    for threads in sorted(range(_WARP, _LARGEST_BLOCK + 1, _WARP), key=lambda each: abs(each - needs.threads)):
        other = needs._replace(threads=threads)
        if threads in allowed and _blocks(sm, other) * _warps(other) > resident:
            return f"{threads:,} threads a block: {counted(_blocks(sm, other), 'block')}"
    return None
