"""The GPUs to judge for: the ways in which people and their tools name one, and its driver or runtime."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain

from msgspec import structs

from gpubin import registry
from gpubin.errors import UsageError
from gpubin.inventory.select import Patterns
from gpubin.model import Gpu, Product, Version
from gpubin.vendors import tables
from gpubin.vendors.interface import Vendor

# What `nvidia-smi -L`, rocminfo, amd-smi and Kubernetes put around a name.
_WRAPPING = re.compile(r"^(?:gpu \d+|(?:market(?:ing)?[ _])?name)\s*:|^[\w./-]+=|\(uuid:.*\)$")
_PARTITION_LINE = re.compile(r"(?i)MIG \S+\s+Device\s+\d+:.*")
_FEATURES = re.compile(r"(?::\w+[+-])+$")
_MOST_WORDS = 10


def gpus() -> list[Product]:
    """The main products that can be named as a GPU. `gpubin gpus --all` lists the rarer ones too."""
    return [product for vendor in registry.VENDORS for product in vendor.catalogue().products]


def _unwrapped(name: str) -> str:
    return _WRAPPING.sub("", name.strip().lower()).strip()


def _meanings(name: str) -> dict[Gpu, str]:
    """Each GPU that a name can mean, with a product's name for it."""
    written = _unwrapped(name)
    for vendor in registry.VENDORS:
        if target := vendor.gpu_target(written):
            return {Gpu(name, vendor.name, target): target}
    base = _FEATURES.sub("", written)
    for more in (False, True):
        found = {
            Gpu(name, vendor.name, target): product.name
            for vendor in registry.VENDORS
            for product in tables.find_products(vendor, base, more=more)
            if (target := vendor.gpu_target(product.target + written[len(base) :]))
        }
        if found:
            break
    return found


def _is_slip(typed: str, known: str) -> bool:
    """Whether two keys differ in a way that keeps the model. A nearby number is another GPU, not a spelling."""
    if typed.replace("o", "0") == known.replace("o", "0"):
        return True
    if any(typed[:at] + typed[at + 1 :] == known for at in range(1, len(typed)) if typed[at] == typed[at - 1]):
        return True
    one, other = (re.fullmatch(r"(\D*)(\d{4}.*)", each) for each in (typed, known))
    if not one or not other or one[2] != other[2]:
        return False
    # A series that is left out, as in 4090, or whose first letter is wrong, as in GTX 4090.
    return other[1].endswith(one[1]) or (len(one[1]) > 2 and one[1][1:] == other[1][1:])


def _suggestions(name: str) -> list[str]:
    close: dict[str, str] = {}
    for vendor in registry.VENDORS:
        catalogue = vendor.catalogue()
        typed = tables.name_key(vendor, tables.without_noise(vendor, _unwrapped(name)))
        known = [(each.name, each.target) for each in (*catalogue.products, *catalogue.more())]
        known += [(spelling, spelling) for spelling in vendor.spellings()]
        close |= {each: target for each, target in known if _is_slip(typed, tables.name_key(vendor, each))}
    return list(close)[:4] if len(set(close.values())) == 1 else []


def parse_gpu(name: str) -> Gpu:
    """A product, or a target as its vendor writes one. A product takes features too, if its target does."""
    found = _meanings(name)
    if len(found) == 1:
        return next(iter(found))
    if found:
        choices = ", ".join(f"{gpu.target} (like {product})" for gpu, product in found.items())
        advice = "give one of these targets, or local"
        raise UsageError(f"{name!r} names GPUs of several architectures: {choices}; {advice}")
    hint = f"did you mean {' or '.join(meant)}? " if (meant := _suggestions(name)) else ""
    advice = "`gpubin gpus --all` lists the names, and 9.0 or gfx90a:xnack- work too"
    raise UsageError(f"unknown GPU {name!r}; {hint}{advice}")


def _split_at_spaces(item: str) -> list[str]:
    """The longest names first. Unless every word belongs to a name, the item stays whole and is refused whole."""
    words, found = item.split(), []
    if len(words) < 2 or _meanings(item):
        return [item]
    while words:
        starts = (" ".join(words[:count]) for count in range(min(len(words), _MOST_WORDS), 0, -1))
        name = next((start for start in starts if start.lower() == "local" or _meanings(start)), None)
        # The 80 of `A100 80` is its memory, not compute capability 8.0.
        if name is None or (name.isdecimal() and not item[0].isdecimal()):
            return [item]
        found.append(name)
        del words[: len(name.split())]
    return found


def split_names(names: Patterns) -> list[str]:
    """The GPUs in a list, as each was written. The comma of `(8, 6)` separates nothing."""
    pieces = [names] if isinstance(names, str) else names or ()
    items = [item.strip(" \t\r[]'\"") for piece in pieces for item in re.findall(r"(?:\(\d+, *\d+\)|[^,;\n])+", piece)]
    return [name for item in items if item and not _PARTITION_LINE.match(item) for name in _split_at_spaces(item)]


def vendor_of(gpu: Gpu) -> Vendor:
    return registry.index().vendors[gpu.vendor]


def oldest_level(gpu: Gpu, driver: int | None = None) -> int:
    """The oldest driver or runtime that has to be served: the one that is stated, or else the GPU's first."""
    if (software := vendor_of(gpu).software) is None:
        return 0
    first, last = software.supporting(gpu.target)
    stated = (driver if software.is_driver else None) or software.installed(gpu) or 0
    return max(first or 0, min(stated, last or stated))


def newest_level(gpu: Gpu) -> int | None:
    """The newest driver or runtime that the GPU can have: the one that is installed, or else its last."""
    if (software := vendor_of(gpu).software) is None:
        return None
    level = software.installed(gpu)
    return software.supporting(gpu.target)[1] if level is None else level


def _local_gpus() -> list[Gpu]:
    answers = [vendor.local_gpus() for vendor in registry.VENDORS if vendor.local_gpus]
    if found := [gpu for own, _ in answers for gpu in own]:
        return found
    raise UsageError(f"no GPU found on this machine: {', and '.join(why for _, why in answers)}; name one instead")


def parse_driver(written: int | str | None) -> int | None:
    """The branch of a driver version: 535 for 535.104.05."""
    if written is None:
        return None
    if match := re.fullmatch(r"[rR]?(\d{3,4})(?:\.\d+){0,2}", str(written).strip()):
        return int(match[1])
    raise UsageError(f"{written!r} is not an NVIDIA driver version; write it like 535 or 535.104.05")


def parse_release(written: str, platform: str) -> Version:
    if match := re.fullmatch(r"(\d{1,2})\.(\d{1,2})(?:[.-][\w.-]+)?", written.strip()):
        return int(match[1]), int(match[2])
    raise UsageError(f"{written!r} is not a {platform} version; write its first two numbers, like 12.4 or 6.3")


def resolve(names: Patterns) -> list[Gpu]:
    meant = [_local_gpus() if name.lower() == "local" else [parse_gpu(name)] for name in split_names(names)]
    if not meant:
        raise UsageError("no GPU was named; give one such as h100, 9.0 or gfx942")
    return list(dict.fromkeys(chain(*meant)))


def with_software(found: Iterable[Gpu], driver: int | str | None, releases: Mapping[str, str | None] = {}) -> list[Gpu]:
    """What the user states replaces what was detected. `releases` goes by the vendor's platform, in lower case."""
    branch = parse_driver(driver)
    stated: dict[str, Mapping[str, object]] = {}
    for vendor in registry.VENDORS:
        written = releases.get(vendor.platform.lower())
        release = None if written is None else parse_release(str(written), vendor.platform)
        own_branch = branch if vendor.software and vendor.software.is_driver else None
        if own_branch or release:
            stated[vendor.name] = {"release": release} | ({"driver": own_branch} if own_branch else {})
    return [structs.replace(gpu, **stated.get(gpu.vendor, {})) for gpu in found]


def common_gpus(vendors: Iterable[Vendor]) -> list[Gpu]:
    return [parse_gpu(name) for vendor in vendors for name in vendor.catalogue().common]


def distinct_gpus(vendors: Iterable[Vendor]) -> list[Gpu]:
    """One product for each target, a common one where there is a choice. Each vendor's oldest come first."""
    found: dict[str, Gpu] = {}
    for vendor in vendors:
        products = [Gpu(product.name, vendor.name, product.target) for product in vendor.catalogue().products]
        found |= {gpu.target: gpu for gpu in products} | {gpu.target: gpu for gpu in products[::-1]}
        found |= {gpu.target: gpu for gpu in common_gpus([vendor])}
    return list(found.values())
