"""Read the CUDA and ROCm code inside libraries and wheels, with no vendor toolkit and no GPU.

The names in `__all__` are the public interface. The packages below are private, and are imported on first use so that
the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from gpubin.version import __version__ as __version__

if TYPE_CHECKING:
    from gpubin.analysis.find.check import check_requirements as check_requirements
    from gpubin.analysis.find.find import Newest as Newest
    from gpubin.analysis.find.find import TriedBuild as TriedBuild
    from gpubin.analysis.find.find import find as find
    from gpubin.api import *  # noqa: F403
else:
    # These import an HTTP client, which no other name should pay for.
    _OF_INDEXES = {"TriedBuild": "find", "Newest": "find", "check_requirements": "check", "find": "find"}

    def __getattr__(name: str) -> object:
        if name == "registry":
            # `from gpubin import registry` asks here first, and must not pay for importing every command.
            return importlib.import_module("gpubin.registry")
        if name in _OF_INDEXES:
            return getattr(importlib.import_module(f"gpubin.analysis.find.{_OF_INDEXES[name]}"), name)
        api = importlib.import_module("gpubin.api")
        if name == "__all__":
            return [public for public in (*dir(api), *_OF_INDEXES) if not public.startswith("_")]
        if name.startswith("_") or not hasattr(api, name):
            raise AttributeError(f"module 'gpubin' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
