"""Read the CUDA and ROCm code inside libraries and wheels, with no vendor toolkit and no GPU.

The names in `__all__` are the public interface. The packages below are private, and are imported on first use so that
the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from gpubin.version import __version__ as __version__

if TYPE_CHECKING:
    from gpubin.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "registry":
            # `from gpubin import registry` asks here first, and must not pay for importing every command.
            return importlib.import_module("gpubin.registry")
        api = importlib.import_module("gpubin.api")
        if name == "__all__":
            return [public for public in dir(api) if not public.startswith("_")]
        if name.startswith("_") or not hasattr(api, name):
            raise AttributeError(f"module 'gpubin' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
