"""What a rewrite will change, worked out before anything is written, and what the result must read back as."""

from typing import NamedTuple

from msgspec import Struct

from gpubin.inventory.objects import CodeObject
from gpubin.inventory.parts import Container, Part
from gpubin.io.pieces import Piece
from gpubin.model import Kind
from gpubin.rewrite.spool import Spool


class NewImage(NamedTuple):
    kind: Kind
    target: str
    sha256: str


class Plan(Struct):
    containers: dict[Container, list[Piece]] = {}
    """New contents, for those that change."""
    dropped: set[CodeObject] = set()
    altered: dict[CodeObject, str] = {}
    """The new hash of each image that stays with other decoded bytes. Every other image stays byte for byte."""
    added: dict[Container, list[NewImage]] = {}
    removed: set[Part] = set()
    """Files and members that go altogether. Their objects are among the dropped."""
    strip: bool = False
    """Whether host files, with or without GPU code, lose their debug data and symbols."""
    warnings: list[str] = []
    spool: Spool | None = None
    """Holds the bytes of new pieces, which are readable for as long as the plan lives."""
