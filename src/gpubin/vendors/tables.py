"""The dated data tables that ship inside the package."""

import os
from functools import cache
from typing import Any


@cache
def gpu_table(package: str) -> dict[str, Any]:
    import tomllib

    with open(os.path.join(os.path.dirname(__file__), package, "products.toml"), "rb") as file:
        return tomllib.load(file)
