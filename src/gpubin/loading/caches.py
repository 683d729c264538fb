"""Recognising the caches of Triton and TorchInductor by their layout: `CACHE/KEY/NAME.cubin`, beside `NAME.json`."""

import os
import re
from collections.abc import Sequence

from gpubin.inventory.parts import Part
from gpubin.model import Location

# Triton has spelled its keys as MD5 and SHA-256 in hexadecimal, and as SHA-256 in base 64 and base 32.
_KEY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{64}|[A-Z2-7]{52}|(?=.*[A-Z])(?=.*[a-z])[\w-]{43}")
_STAGES = (".ttir", ".ttgir", ".llir", ".ptx", ".amdgcn", ".source")
# TorchInductor keeps one Triton cache for each device.
_DEVICE = re.compile(r"(?<=triton)[/\\]\d+$")


def cache_folders(parts: Sequence[Part], inputs: Sequence[str]) -> dict[Part, Location]:
    """The cache that each cached file of GPU code is in."""
    loose = [part for part in parts if part.is_gpu_file and part.library is part]
    paths = {part.location.path for part in parts} if loose else set()
    return {part: _cache_of(part.location, inputs) for part in loose if _is_cached(part.location.path, paths)}


def _is_cached(path: str, paths: set[str]) -> bool:
    stem = os.path.splitext(path)[0]
    if f"{stem}.json" not in paths:
        return False
    cache, key, name = ["", "", *re.split(r"[/\\!]", stem)][-3:]
    has_group = f"{stem.removesuffix(name)}__grp__{name}.json" in paths
    if not (has_group or any(stem + stage in paths for stage in _STAGES)):
        return False
    # Packages ship the same files for kernels compiled ahead of time, in folders that are named after the kernels.
    return _KEY.fullmatch(key) is not None or cache.lower().endswith("cache")


def _cache_of(file: Location, inputs: Sequence[str]) -> Location:
    if archive := file.root:
        folder = _DEVICE.sub("", "/".join(file.inner.split("/")[:-2]))
        return archive.inside(folder) if folder else archive
    folder = _DEVICE.sub("", os.path.dirname(os.path.dirname(file.file)))
    # The input may be a part of the cache.
    roots = (root for root in inputs if file.file.startswith(os.path.join(root, "")) and len(root) >= len(folder))
    return Location(next(roots, folder or os.curdir))
