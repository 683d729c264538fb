"""The dated data tables that ship inside the package."""

import os
from functools import cache
from typing import Any

from gpubin.model import Product
from gpubin.vendors.interface import Catalogue


@cache
def gpu_table(vendor: str, name: str = "gpus") -> dict[str, Any]:
    import tomllib

    with open(os.path.join(os.path.dirname(__file__), vendor, f"{name}.toml"), "rb") as file:
        return tomllib.load(file)


@cache
def catalogue(vendor: str) -> Catalogue:
    table = gpu_table(vendor, "products")
    products = [
        Product(name, vendor, group["target"], group["line"], table["sources"][group["source"]], table["checked"])
        for group in table["products"]
        for name in group["names"]
    ]
    return Catalogue(products, table["common"], lambda: _more(vendor), table["ambiguous"], table["noise"])


@cache
def _more(vendor: str) -> list[Product]:
    table, checked = gpu_table(vendor, "more_products"), gpu_table(vendor, "products")["checked"]
    return [
        Product(name, vendor, target, "other", table["source"], checked)
        for target, names in table["names"].items()
        for name in names
    ]
