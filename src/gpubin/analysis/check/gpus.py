"""The GPUs that gpubin knows by name, and the ways in which users name one."""

import re
from collections.abc import Iterable
from functools import cache

from msgspec import Struct, structs

from gpubin.errors import UsageError
from gpubin.inventory.select import Patterns, split_list
from gpubin.model import Gpu
from gpubin.vendors.amd import targets
from gpubin.vendors.nvidia.compat import capability
from gpubin.vendors.tables import gpu_table

VENDOR_NAMES = {"nvidia": "NVIDIA", "amd": "AMD"}
_PACKAGES = {"nvidia": "nvidia", "amd": "amd"}
_BRANDS = re.compile(r"nvidia|geforce|tesla|jetson|amd|instinct|radeon")
_AMD_TARGET = re.compile(r"gfx\d{1,2}\d[0-9a-f](?::(?:xnack|sramecc)[+-])*")


class Product(Struct, frozen=True):
    name: str
    vendor: str
    target: str
    line: str
    source: str
    checked: str


def gpus() -> list[Product]:
    """Every product that can be named as a GPU."""
    found = []
    for vendor, package in _PACKAGES.items():
        table = gpu_table(package)
        for group in table["products"]:
            source = table["sources"][group["source"]]
            found += [
                Product(name, vendor, group["target"], group["line"], source, table["checked"])
                for name in group["names"]
            ]
    return found


def _key(name: str) -> str:
    return _BRANDS.sub("", re.sub(r"[\s_-]", "", name.lower()))


@cache
def _by_key() -> dict[str, Product]:
    return {_key(product.name): product for product in gpus()}


def parse_gpu(name: str) -> Gpu:
    """A product, a compute capability (`9.0`, `sm_90`) or an AMD target. AMD products take features too."""
    written = name.strip().lower()
    if match := re.fullmatch(r"([1-9]\d?)\.(\d)|sm[_-]?([1-9]\d?)(\d)[af]?", written):
        return Gpu(name, "nvidia", capability(int("".join(filter(None, match.groups())))))
    base, colon, features = written.partition(":")
    product = _by_key().get(_key(base))
    if product is not None and product.vendor == "nvidia" and not colon:
        return Gpu(name, "nvidia", product.target)
    if _AMD_TARGET.fullmatch(target := (product.target if product else base) + colon + features):
        return Gpu(name, "amd", targets.join(*targets.split(target)))

    import difflib

    names = {key: each.name for key, each in _by_key().items()}
    names |= {each: each for each in targets.PROCESSORS.values() if "generic" not in each}
    close = [key for key in names if len(_key(base)) > 2 and _key(base) in key][:4]
    # A name pasted from nvidia-smi has more after the product's.
    close = close or sorted((key for key in names if _key(base).startswith(key)), key=len)[-1:]
    close = close or difflib.get_close_matches(_key(base), names, 4, 0.55)
    meant = [names[key] for key in close]
    # CMake and nvcc users write a compute capability without its point.
    if base.isdecimal() and (dotted := f"{base[:-1]}.{base[-1]}") in {each.target for each in gpus()}:
        meant = [dotted]
    hint = f"did you mean {' or '.join(meant)}? " if meant else ""
    raise UsageError(f"unknown GPU {name!r}; {hint}`gpubin gpus` lists the names, and 9.0 or gfx90a:xnack- work too")


def parse_driver(written: int | str | None) -> int | None:
    """The branch of a driver version: 535 for 535.104.05."""
    if written is None:
        return None
    match = re.fullmatch(r"[rR]?(\d{3,4})(?:\.\d+){0,2}", str(written).strip())
    if match is None:
        raise UsageError(f"{written!r} is not an NVIDIA driver version; write it like 535 or 535.104.05")
    return int(match[1])


def resolve(names: Patterns, driver: int | str | None = None) -> list[Gpu]:
    found: list[Gpu] = []
    for name in split_list(names):
        if name.lower() == "local":
            from gpubin.analysis.check.local import local_gpus

            found += local_gpus()
        else:
            found.append(parse_gpu(name))
    if not found:
        raise UsageError("no GPU was named; give one such as h100, 9.0 or gfx942")
    return with_driver(dict.fromkeys(found), driver)


def with_driver(found: Iterable[Gpu], driver: int | str | None) -> list[Gpu]:
    branch = parse_driver(driver)
    return [structs.replace(gpu, driver=branch) if branch and gpu.vendor == "nvidia" else gpu for gpu in found]


def common_gpus(vendors: Iterable[str]) -> list[Gpu]:
    return [parse_gpu(name) for vendor in vendors for name in gpu_table(_PACKAGES[vendor])["common"]]


def distinct_gpus(vendors: Iterable[str]) -> list[Gpu]:
    """One product for each target, a common one where there is a choice."""
    found: dict[str, Gpu] = {}
    for vendor in vendors:
        products = [Gpu(each.name, vendor, each.target) for each in gpus() if each.vendor == vendor]
        found |= {gpu.target: gpu for gpu in products} | {gpu.target: gpu for gpu in products[::-1]}
        found |= {gpu.target: gpu for gpu in common_gpus([vendor])}
    return list(found.values())
