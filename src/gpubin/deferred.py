"""Every command imports the registry, and so every reader and writer and their libraries. It runs few of them.

Import the real modules under `TYPE_CHECKING`, so that mypy and import-linter still see them.
"""

from importlib import import_module
from typing import TYPE_CHECKING


class _Library:
    """Stands for a module, which is imported when any of its names is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return getattr(import_module(self._module), name)


class _Deferred(_Library):
    """Its functions can be named at once, and it is imported only when one is called."""

    def __getattr__(self, name: str) -> object:
        return lambda *arguments: getattr(import_module(self._module), name)(*arguments)


def deferred(package: str, names: str) -> list[_Deferred]:
    return [_Deferred(f"gpubin.{package}.{name}") for name in names.split()]


__all__ = ["bz2", "difflib", "futures", "hashlib", "lzma", "subprocess", "tempfile", "zlib_ng", "zstandard"]
if TYPE_CHECKING:
    import bz2
    import difflib
    import hashlib
    import lzma
    import subprocess
    import tempfile
    from concurrent import futures

    import zstandard
    from zlib_ng import zlib_ng
else:
    bz2, difflib, hashlib, lzma = map(_Library, ("bz2", "difflib", "hashlib", "lzma"))
    subprocess, tempfile, zstandard = map(_Library, ("subprocess", "tempfile", "zstandard"))
    futures, zlib_ng = _Library("concurrent.futures"), _Library("zlib_ng.zlib_ng")
