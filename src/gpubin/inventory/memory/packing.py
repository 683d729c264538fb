"""Records as bytes, for the same gpubin to read again.

They are pickled, as they are for a worker, so that no field can be forgotten and equal images stay one object. Reading
builds only gpubin's own plain records, and so runs no code that the bytes could choose.
"""

import copyreg
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from msgspec import Struct

from gpubin.io.limits import Limits

Reducers = Mapping[type, Callable[[Any], Any]]
# msgspec builds records that take keywords through a function of its own, whose name differs between releases.
_WITH_KEYWORDS: Any = Limits().__reduce__()[0]
_HELPERS = {("gpubin.registry", "_format_at"), ("gpubin.archives.filetree", "FileTree")}
_HELPERS |= {(_WITH_KEYWORDS.__module__, _WITH_KEYWORDS.__name__)}


def pack(value: object, reducers: Reducers | None = None) -> bytes:
    pickler = pickle.Pickler(packed := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    if reducers:
        pickler.dispatch_table = {**copyreg.dispatch_table, **reducers}
    pickler.dump(value)
    return packed.getvalue()


def unpack(data: bytes, makers: Mapping[str, Callable[..., object]] | None = None) -> Any:
    """`makers` take the place of the functions of those names, which the reducers have named."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.makers = makers or {}
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    makers: Mapping[str, Callable[..., object]]

    def find_class(self, module: str, name: str) -> object:
        return self.makers.get(name) or _record_type(module, name)


@cache
def _record_type(module: str, name: str) -> object:
    if module.startswith("gpubin.") and module.isascii() and "__" not in module:
        __import__(module)
    found = getattr(sys.modules.get(module), name, None)
    is_record = isinstance(found, type) and issubclass(found, Struct | tuple) and found.__module__.startswith("gpubin.")
    if not (is_record or (module, name) in _HELPERS):
        raise pickle.UnpicklingError(f"{module}.{name} is not a record")
    return found
