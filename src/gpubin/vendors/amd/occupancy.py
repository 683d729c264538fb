"""How many waves of a kernel fit on one SIMD, by the model behind clang's `Occupancy [waves/SIMD]` remark."""

import math
from functools import lru_cache
from typing import NamedTuple

from gpubin.io.units import counted
from gpubin.model import Kernel, Occupancy
from gpubin.vendors.tables import by_processor


class _Limits(NamedTuple):
    """A row of simds.toml."""

    waves: int
    registers: int
    granule: int
    wave: int
    shared_kib: int
    block_kib: int
    barriers: int


class _WaveNeeds(NamedTuple):
    registers: int
    scalars: int
    shared: int
    block: int
    wave: int


_SIMDS = 4
_LARGEST_BLOCK = 1024
# Waves, and the most scalar registers that allow them. RDNA gives every wave a full set.
_SCALAR_STEPS = {10: 80, 9: 88, 8: 100}


def occupancy(kernel: Kernel, target: str, block: int | None, dynamic_shared: int) -> Occupancy | None:
    limits = _limits(target.partition(":")[0])
    registers, scalars, shared = kernel.registers, kernel.scalar_registers, kernel.shared_bytes
    if limits is None or registers is None or scalars is None or shared is None:
        return None
    wave = kernel.wavefront_size or 0
    if wave not in (limits.wave, 64):
        return None
    required = math.prod(kernel.required_threads or (0,))
    most = kernel.max_threads or _LARGEST_BLOCK
    # A kernel with no launch bounds records the largest block, so that value says nothing about its launches.
    assumed = not block and not required and most == _LARGEST_BLOCK
    threads = block or required or most
    needs = _WaveNeeds(registers, scalars if limits.wave == 64 else 0, shared + dynamic_shared, threads, wave)
    return _occupancy(limits, needs, required or most, assumed)


@lru_cache(maxsize=256)
def _limits(processor: str) -> _Limits | None:
    family = by_processor("amd", "simds").get(processor)
    return _Limits(**family["limits"]) if family else None


def _bounds(limits: _Limits, needs: _WaveNeeds) -> dict[str, int]:
    """The waves per SIMD that each resource allows."""
    granule = limits.granule * limits.wave // needs.wave
    per_block = -(-needs.block // needs.wave)
    by_slots = _SIMDS * limits.waves // per_block
    # A block of one wave needs no barrier.
    blocks = by_slots if per_block == 1 else min(by_slots, limits.barriers)
    by_shared = 0 if needs.shared > limits.block_kib * 1024 else limits.shared_kib * 1024 // max(needs.shared, 1)
    by_scalars = next((waves for waves, most in _SCALAR_STEPS.items() if needs.scalars <= most), 7)
    return {
        "registers": limits.registers // limits.granule // max(1, -(-needs.registers // granule)),
        "scalar registers": limits.waves if by_scalars == 10 else by_scalars,
        "shared": -(-by_shared * per_block // _SIMDS),
        "block size": -(-blocks * per_block // _SIMDS),
        "waves": limits.waves,
    }


@lru_cache(1 << 14)
def _occupancy(limits: _Limits, needs: _WaveNeeds, most: int, assumed: bool) -> Occupancy:
    bounds = _bounds(limits, needs)
    if needs.block > most:
        bounds["block size"] = 0
    waves = min(bounds.values())
    full = waves == limits.waves
    limited_by = ("waves",) if full else tuple(name for name, bound in bounds.items() if bound == waves)
    hint = None if full or needs.block > most else _hint(limits, needs, limited_by, waves)
    return Occupancy(
        fraction=waves / limits.waves,
        limited_by=limited_by,
        block=needs.block,
        block_assumed=assumed,
        waves_per_simd=waves,
        hint=f"the kernel accepts blocks of at most {most} threads" if needs.block > most else hint,
    )


def _hint(limits: _Limits, needs: _WaveNeeds, limited_by: tuple[str, ...], waves: int) -> str | None:
    """Every resource that binds must give way before another wave fits."""
    changes, new = [], needs
    if "block size" in limited_by:
        sizes = sorted(range(needs.wave, _LARGEST_BLOCK + 1, needs.wave), key=lambda size: abs(size - needs.block))
        block = next(size for size in sizes if _bounds(limits, needs._replace(block=size))["block size"] > waves)
        new = new._replace(block=block)
        changes.append(f"blocks of {block} threads")
    bounds = _bounds(limits, new)
    if bounds["registers"] <= waves:
        granules = limits.registers // limits.granule // (waves + 1)
        new = new._replace(registers=granules * limits.granule * limits.wave // needs.wave)
        changes.append(counted(needs.registers - new.registers, "fewer register"))
    if bounds["scalar registers"] <= waves:
        new = new._replace(scalars=_SCALAR_STEPS[waves + 1])
        changes.append(counted(needs.scalars - new.scalars, "fewer scalar register"))
    if bounds["shared"] <= waves:
        blocks = waves * _SIMDS // -(-new.block // new.wave) + 1
        new = new._replace(shared=min(limits.shared_kib * 1024 // blocks, limits.block_kib * 1024))
        changes.append(counted(needs.shared - new.shared, "fewer shared byte"))
    after = min(_bounds(limits, new).values())
    return f"{' and '.join(changes)}: {counted(after, 'wave')}"
