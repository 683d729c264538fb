"""The GPUs that gpubin knows by name, and the ways in which users and their tools write one."""

import re

from gpubin import registry
from gpubin.errors import UsageError
from gpubin.inventory.select import Patterns
from gpubin.model import Gpu, Product
from gpubin.vendors import names as naming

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
            for product in naming.find(vendor, base, more=more)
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
        typed = naming.key(vendor, naming.without_noise(vendor, _unwrapped(name)))
        known = [(each.name, each.target) for each in (*catalogue.products, *catalogue.more())]
        known += [(spelling, spelling) for spelling in vendor.spellings()]
        close |= {each: target for each, target in known if _is_slip(typed, naming.key(vendor, each))}
    return list(close)[:4] if len(set(close.values())) == 1 else []


def parse_gpu(name: str) -> Gpu:
    """A product, or a target as its vendor writes one. A product takes features too, if its target does."""
    found = _meanings(name)
    if len(found) == 1:
        return next(iter(found))
    if found:
        choices = ", ".join(f"{gpu.target} (like {product})" for gpu, product in found.items())
        raise UsageError(
            f"{name!r} names GPUs of several architectures: {choices}; give one of these targets, or local"
        )
    meant = _suggestions(name)
    hint = f"did you mean {' or '.join(meant)}? " if meant else ""
    raise UsageError(
        f"unknown GPU {name!r}; {hint}`gpubin gpus --all` lists the names, and 9.0 or gfx90a:xnack- work too"
    )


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
