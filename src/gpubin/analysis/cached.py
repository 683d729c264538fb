"""Reading through the cache, so that files which have not changed are not read again."""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.memory.memory import FileMemory
from gpubin.io.output import StrPath, is_within
from gpubin.io.span import escaped
from gpubin.io.units import listed
from gpubin.toolchain.cache.store import Store

_KIND = "files"


@contextlib.contextmanager
def opened_with_cache(source: Inputs | Binary, cache: bool, cache_dir: StrPath | None) -> Iterator[Inventory]:
    """As `opened`. Only paths can be remembered, and only if the reading of them has not begun."""
    with opened(source) as inventory:
        paths = [given for given in inventory.inputs if isinstance(given, str)]
        store = Store(cache_dir) if cache and paths and paths == inventory.inputs and inventory.is_unread else None
        if store is None or not _is_apart(store.folder, paths):
            yield inventory
            return
        # Locations are spelled as the inputs are, so each spelling has its own entry.
        places = list(map(os.path.abspath, paths))
        name, key = listed(map(escaped, places), 1), ascii((paths, places, inventory.options, msgspec.__version__))
        inventory.memory = memory = FileMemory(store.recall(name, _KIND, key))
        yield inventory
        if data := memory.changed():
            store.remember(name, _KIND, key, data)
            store.trim()


def _is_apart(folder: str, paths: list[str]) -> bool:
    """An input must not change, and a folder would if the cache were in it."""
    try:
        return not any(is_within(os.path.realpath(folder), os.path.realpath(path)) for path in paths)
    except OSError:
        # The working folder has been deleted.
        return False
