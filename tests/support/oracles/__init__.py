"""What the vendors' own tools say about a file, as records. Nothing in this package imports gpubin."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Object:
    """A code object as a tool extracted it."""

    kind: str
    target: str
    path: Path
    functions: list[dict]
    """One record for each function, under gpubin's field names. A field that the tool did not print is absent."""
