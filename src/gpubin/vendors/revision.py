"""What a container's writer is asked to change."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpubin.vendors.history import History


class Addition(Struct, frozen=True):
    target: str
    image: bytes
    version: tuple[int, int] = (0, 0)
    """Of the image's format, for a container that records it."""
    codec: str = "none"
    attributes: bytes = b""
    """What the container repeats of the image, such as a cubin's `.nv.compat` section."""


class Revision(Struct, frozen=True):
    """Entries are numbered in the order in which the format lists them."""

    keep: Sequence[bool]
    replaced: Mapping[int, bytes] = {}
    """New decoded bytes."""
    codecs: Mapping[int, str] = {}
    """Entries to compress hard, each with this codec. One that would not get smaller stays as it is."""
    added: Sequence[Addition] = ()
    history: History | None = None
    """It replaces any that the container has."""
