"""Reading the libraries that a loader could meet, starting from those of some packages."""

import posixpath
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, Literal

from msgspec import structs

from gpubin.errors import ReadError
from gpubin.hosts.interface import Dependencies, Symbols
from gpubin.inventory import linkage
from gpubin.inventory.memory import facts
from gpubin.inventory.objects import Part
from gpubin.io.limits import Limits
from gpubin.iterables import collected
from gpubin.loading.host import HostFile, Want
from gpubin.loading.linking import known
from gpubin.loading.linking.files import Files, identity_of
from gpubin.loading.records import LibraryRecord
from gpubin.model import Location, Problem

_ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")
# What it stands for is built into each distribution's loader.
_LIB, _LIB_FOLDERS = re.compile(r"\$LIB\b|\$\{LIB\}"), ("lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "lib64", "lib")
_CONSTANTS = (".rodata", ".rdata")
# Names without a version are noise. Each pattern starts with a literal, which makes the search many times quicker.
_NAME_ENDS = (re.compile(rb"\.so\.\d+(?:\.\d+)?(?=\0)"), re.compile(rb"\.dll(?=\0)"))
_NAME_START = re.compile(rb"(?<![\w ./-])[\w-]+\Z")
_LONGEST_NAME, _WINDOW = 64, 8 << 20
_OF_THE_INTERPRETER = ("Py", "_Py")


class Libraries:
    def __init__(self, files: Files, with_code: Mapping[Location, LibraryRecord], limits: Limits) -> None:
        self._files, self._with_code, self._limits = files, with_code, limits
        self._inputs = {identity_of(part): part.location for part in files.inputs.values() if part.host}
        self._identities: dict[Hashable, int] = {}
        self.dependencies = cache(self._dependencies)
        self.describe = cache(self._describe)

    def _dependencies(self, path: str) -> Dependencies:
        with self._files.opened(path) as part:
            return linkage.dependencies(part) if part else Dependencies()

    def _describe(self, path: str) -> HostFile:
        """With all but its symbols."""
        linked, key = self.dependencies(path), (self._files.status(path) or [path])[0]
        location = self._inputs.get(key)
        library = self._with_code.get(location) if location else None

        def expanded(written: str) -> str:
            return _ORIGIN.sub(lambda _: posixpath.dirname(path), written)

        def folders(written: Iterable[str]) -> tuple[str, ...]:
            spelled = (_LIB.sub(name, expanded(folder)) for folder in written for name in _LIB_FOLDERS)
            found = (self._files.real_folder(folder) for folder in dict.fromkeys(spelled) if folder.startswith("/"))
            return tuple(folder for folder in dict.fromkeys(found) if self._files.names(folder))

        needed = (name.lower() if linked.is_windows else expanded(name) for name in linked.needed)
        toolkits = (stamp.toolkit[0] for stamp in library.stamps if stamp.toolkit) if library else ()
        return HostFile(
            path=path,
            identity=self._identities.setdefault(key, len(self._identities)),
            location=location,
            own_name=linked.own_name,
            needed=tuple(self._files.place(name) if name.startswith("/") else name for name in needed),
            rpath=folders(linked.rpath),
            runpath=None if linked.runpath is None else folders(linked.runpath),
            code=library.vendors if library else (),
            code_bytes=sum(container.stored_bytes for container in library.containers) if library else 0,
            toolkit=max(toolkits, default=None),
        )

    def with_names_opened(self, file: HostFile) -> HostFile:
        """A vendor's libraries name many others that they do without."""
        if not file.code or known.library(file.name):
            return file
        with self._files.opened(file.path) as part:
            names = names_opened(part, self._limits) if part else ()
        return structs.replace(file, opens=tuple(name for name in names if name not in (*file.needed, file.own_name)))

    def with_symbols(self, found: list[HostFile]) -> list[HostFile]:
        """What each takes from the others is remembered for as long as they all stay the same."""
        about = [(file.identity, self._files.stamp(file.path)) for file in found]
        home = next(filter(None, (self._files.inputs.get(file.path) for file in found)), None)
        if (fields := facts.recall(home, "symbols", about) if home else None) is None:
            fields = list(self._symbol_fields(found, failures := list[Problem]()))
            if home and all(stamp for _, stamp in about) and all(one.kind != "unreadable" for one in failures):
                facts.keep(home, "symbols", fields, about)
        return [structs.replace(file, **own) for file, own in zip(found, fields, strict=True)]

    def _symbol_fields(self, found: list[HostFile], failures: list[Problem]) -> Iterator[dict[str, Any]]:
        tables, broken = dict[int, Symbols | None](), set[int]()
        for file in found:
            if file.identity not in tables:
                with self._files.opened(file.path) as part:
                    tables[file.identity] = linkage.symbols(part, self._limits, failures.append) if part else None
                    if part is None and self._files.status(file.path):
                        failures.append(Problem(Location(file.path), "unreadable", "cannot open"))
                    broken.update([file.identity] if part and not part.host else ())
        readable = {identity: table for identity, table in tables.items() if table}
        wanted = {name for table in readable.values() for names in table.imports.values() for name in names}
        definitions = collected(
            (name, (identity, version))
            for identity, table in readable.items()
            for version, runs in table.exports.items()
            for run in runs
            for name in wanted.intersection(run.split("\0"))
        )

        @cache
        def definers(name: str, version: str) -> tuple[int, ...]:
            """A definition with no version serves any, and a reference with none takes any."""
            return tuple(
                {one: None for one, own in definitions.get(name, ()) if own == version or not (own and version)}
            )

        for file in found:
            if (table := tables[file.identity]) is None:
                yield {"is_opaque": True, "is_broken": file.identity in broken}
                continue
            wants: dict[Hashable, Want] = {}
            for version, names in table.imports.items():
                for name in (name for name in names if not name.startswith(_OF_THE_INTERPRETER)):
                    own = definers(name, version)
                    # Those that nothing defines differ in what may excuse them.
                    wants.setdefault((version, own or _kind_of(name)), Want(name, version, own))
            yield {
                "defines": tuple(filter(None, table.exports)),
                "versions": table.versions,
                "wants": tuple(wants.values()),
                "string_abi": _string_abi(table),
                "is_module": any("\0PyInit_" in f"\0{run}" for runs in table.exports.values() for run in runs),
            }


def _string_abi(table: Symbols) -> Literal["old", "new"] | None:
    names = [name for own in table.imports.values() for name in own]
    old, new = (sum(name.startswith(start) for name in names) for start in ("_ZNSs", "_ZNSt7__cxx1112basic_string"))
    return "old" if old > new else "new" if new else None


def _kind_of(symbol: str) -> Hashable:
    return known.is_of_driver(symbol), known.framework_defining(symbol)


def names_opened(part: Part, limits: Limits) -> tuple[str, ...]:
    """The known GPU libraries that a file names among its constants."""
    try:
        return part.names_opened or facts.remembered(part, "names", partial(_known_names_in, part, limits))
    except ReadError:
        return ()


def _known_names_in(part: Part, limits: Limits) -> tuple[str, ...]:
    return tuple(sorted(set(filter(known.vendor_needing, _names_in(part, limits)))))


def _names_in(part: Part, limits: Limits) -> Iterator[str]:
    if part.host is None or (span := part.span) is None:
        return
    for section in part.host.sections(span, limits.meter(span)):
        for start in range(0, section.size, _WINDOW) if section.name in _CONSTANTS else ():
            data = span.peek(min(_WINDOW + _LONGEST_NAME, section.size - start), section.offset + start)
            for end in (end for pattern in _NAME_ENDS for end in pattern.finditer(data)):
                if stem := _NAME_START.search(data, max(end.start() - _LONGEST_NAME, 0), end.start()):
                    name = (stem[0] + end[0]).decode()
                    if known.major_of(name) is not None:
                        yield name.lower() if name.endswith(".dll") else name
