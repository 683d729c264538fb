"""Finding a vendor's product by name. Only words that are known not to change the architecture are ignored."""

import re
from collections.abc import Iterable
from functools import cache

from gpubin.model import Product
from gpubin.vendors.interface import Vendor


def key(vendor: Vendor, name: str) -> str:
    """What is left without case, punctuation and brands."""
    return re.sub("|".join(vendor.brands), "", re.sub(r"\((?:tm|r)\)|[\s_()®™-]", "", name.lower()))


def without_noise(vendor: Vendor, name: str) -> str:
    """A name without its memory size, form factor and the like."""
    words = " ".join(re.sub(r"(?i)\((?:tm|r)\)|[_()-]", " ", name).split())
    for pattern in vendor.catalogue().noise:
        words = re.sub(rf"(?i)(?:{pattern})(?= |$)", "", words)
    return words.strip()


def _by_key(vendor: Vendor, products: Iterable[Product]) -> dict[str, list[Product]]:
    found: dict[str, list[Product]] = {}
    for product in products:
        found.setdefault(key(vendor, product.name), []).append(product)
    return found


@cache
def _index(vendor: Vendor, more: bool) -> dict[str, list[Product]]:
    catalogue = vendor.catalogue()
    if not more:
        return _by_key(vendor, catalogue.products)
    found = _by_key(vendor, catalogue.more())
    by_name = {product.name: product for product in (*catalogue.more(), *catalogue.products)}
    return found | {key(vendor, name): [by_name[each] for each in meant] for name, meant in catalogue.ambiguous.items()}


def find(vendor: Vendor, name: str, *, more: bool = True) -> list[Product]:
    """The products that a name can mean. Without `more`, only the short table is read."""
    for trimmed in (False, True):
        wanted = key(vendor, without_noise(vendor, name) if trimmed else name)
        if found := _index(vendor, False).get(wanted) or (more and _index(vendor, True).get(wanted)):
            return found
    return []
