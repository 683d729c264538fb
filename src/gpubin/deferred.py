"""The registry names every reader and writer, and every command imports it. Most run in none of them.

Import the real modules under `TYPE_CHECKING`, so that mypy and import-linter still see them.
"""

from importlib import import_module


class Deferred:
    """Stands for a module. Its functions can be named at once, and it is imported when one is called."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, function: str) -> object:
        return lambda *arguments: getattr(import_module(self._module), function)(*arguments)


def deferred(package: str, names: str) -> list[Deferred]:
    return [Deferred(f"gpubin.{package}.{name}") for name in names.split()]
