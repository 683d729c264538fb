"""Writing code objects to files of their own."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from functools import partial

from msgspec import Struct

from gpubin.errors import OutputError, UsageError
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, identity, kind_of
from gpubin.inventory.payloads import Payload, file_bytes
from gpubin.inventory.select import Patterns
from gpubin.io.output import StrPath, is_within, refuse_inputs, safe_name, write_file, writing
from gpubin.io.span import escaped
from gpubin.model import Kind, Location

# File systems allow 255 bytes, and the offset, target and extension need room too.
_LONGEST_STEM = 150


class Extracted(Struct, frozen=True, kw_only=True):
    id: int
    file: str
    member: str | None
    kind: Kind
    target: str | None
    path: str
    bytes: int


def extract(
    source: Inputs | Binary,
    folder: StrPath,
    *,
    target: Patterns = None,
    kind: Patterns = None,
    name: Patterns = None,
    ids: Iterable[int] | None = None,
    force: bool = False,
) -> list[Extracted]:
    """Write the decoded objects into `folder`. `name` selects the objects that hold a matching kernel.

    With an open `Binary`, an object that cannot be decoded is left out and shows in its `problems`. With paths there
    is nowhere to look for problems, so the first is raised after the rest has been written.
    """
    with opened(source) as inventory:
        binary = Binary(inventory)
        destination = {found: os.path.join(folder, file) for found, file in _file_names(inventory).items()}
        if name is None:
            wanted = list(binary.objects(target=target, kind=kind))
        else:
            wanted = [found for found, _ in binary.kernels(target=target, kind=kind, name=name, relocatable=True)]
        if ids is not None:
            numbers = set(ids)
            if missing := numbers - {found.id for found in destination}:
                raise UsageError(f"there is no object with id {min(missing)}; `gpubin list` shows the ids")
            wanted = [found for found in wanted if found.id in numbers]
        if not force and (taken := [destination[found] for found in wanted if os.path.lexists(destination[found])]):
            others = f", as do {len(taken) - 1:,} more" if len(taken) > 1 else ""
            raise OutputError(f"{taken[0]} already exists{others}; nothing was written (--force overwrites)")
        for found in wanted if force else ():
            refuse_inputs(destination[found], inventory.titles())

        if wanted:
            with writing(folder):
                os.makedirs(folder, exist_ok=True)
        written = [
            Extracted(**identity(found), id=found.id, path=escaped(destination[found]), bytes=size)
            for found, size in inventory.run((found, partial(_write, destination[found])) for found in wanted)
            if size is not None
        ]
        if not isinstance(source, Binary):
            inventory.raise_first_problem()
        return written


def _write(path: str, payload: Payload) -> int:
    data = file_bytes(payload)
    # Waiting for the disk after each of thousands of files would take minutes, and they can be made again.
    write_file(path, data, durable=False)
    return len(data)


def _file_names(inventory: Inventory) -> dict[CodeObject, str]:
    """A name for every object, whatever the filters, so that one object always gets the same name."""
    folders, names, uses = inventory.folders(), {}, Counter[str]()
    for part in (part for part in inventory.parts() if part.containers):
        stem = _stem(part.location, folders)
        # Archives can repeat a name, and some file systems ignore case.
        uses[stem.lower()] += 1
        if uses[stem.lower()] > 1:
            stem += f"~{uses[stem.lower()]}"
        for found in part.objects:
            place = f"{found.offset:08x}" + ("" if found.decoded_offset is None else f"+{found.decoded_offset:08x}")
            name = f"{stem}.{place}.{safe_name(found.target or 'unknown')[:40]}"
            uses[name] += 1
            names[found] = f"{name}{f'~{uses[name]}' if uses[name] > 1 else ''}.{kind_of(found).extension}"
    return names


def _stem(location: Location, folders: list[str]) -> str:
    folder = next((folder for folder in folders if is_within(os.path.dirname(location.file), folder)), None)
    file = os.path.basename(location.file) if folder is None else os.path.relpath(location.file, folder)
    stem = "--".join(map(safe_name, [file, *(location.member.split("!") if location.member else ())]))
    if len(stem) > _LONGEST_STEM:
        stem = f"{stem[:40]}--{hashlib.sha256(stem.encode()).hexdigest()[:8]}--{stem[52 - _LONGEST_STEM :]}"
    return stem
