"""Pinning replacement kernels to the exact PTX that they were written for.

`d4r-kernels.txt` has rows of `NAME HASH` that d4r's loader reads, under comments that only gpubin reads. There is no
specification. The format follows the source of d4r: https://github.com/countervolts/d4r
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpubin.errors import DamageError, InputError, ReadError, RefusedError, UsageError, cause, noted, too_new
from gpubin.inventory import binary
from gpubin.inventory.inputs import Options, check_input, opening
from gpubin.inventory.inventory import Inventory
from gpubin.io.codecs import Decoder
from gpubin.io.limits import Budget, Limits
from gpubin.io.output import (
    StrPath,
    file_sha256,
    path_list,
    read_bytes,
    refuse_inputs,
    refuse_replacing,
    same_file,
    write_file,
)
from gpubin.io.source import CHUNK
from gpubin.io.span import Span, escaped, saved_text
from gpubin.iterables import collected, grouped
from gpubin.model import Detail, Location, Param
from gpubin.vendors.entry import Entry
from gpubin.vendors.nvidia import fatbin, ptx

# d4r's ray-reconstruction kernels. The other DLSS library defines some of the same names with different code.
RR_NAMES = "cuda_dldn_engine_*"
_FILE_NAME = "d4r-kernels.txt"
_NEWEST = 1
# The loader reads names of up to 127 bytes, and lines of up to 511. It would take the rest of a longer one for a row.
_LOADABLE_NAME = re.compile(r"[!\"$-~][!-~]{0,126}")
_LONGEST_LIBRARY_NAME = 200
_ROW = re.compile(r"(\S+)\s+(?:0x)?([0-9a-fA-F]{1,16})")
_VERSION = re.compile(r"#\s*gpubin-manifest\s+version\s+(\d{1,9})")
_REPLACEMENT = re.compile(r"#\s*replacement\s+(\S+)\.hsaco\s+sha256\s+([0-9a-f]{64})")
# A header, and the start of an entry whose own header has a believable size.
_FATBIN = re.compile(re.escape(fatbin.MAGIC) + rb"(?=\x01\0\x10\0(?:.{6}\0\0.{6}\0\0|.{0,15}\Z))", re.DOTALL)
_OVERLAP = 32


class Pin(Struct, frozen=True, kw_only=True):
    name: str
    hash: str
    libraries: tuple[str, ...]


class Manifest(Struct, frozen=True, kw_only=True):
    path: str
    rows: tuple[Pin, ...]
    """What the libraries define now."""
    changed: dict[str, str]
    """With `check`: what is no longer as the stored manifest says, by kernel name."""
    warnings: tuple[str, ...]


class _ManifestFile(NamedTuple):
    hashes: dict[str, set[str]]
    replacements: dict[str, str]
    """SHA-256 by name. d4r's own tool records none."""


class _Definition(NamedTuple):
    name: str
    hash: str
    library: str
    location: Location
    codec: str
    params: tuple[Param, ...] | None
    """None if the module is too irregular to parse."""


def manifest(
    folder: StrPath,
    libraries: StrPath | Iterable[StrPath] = (),
    *,
    owners: Iterable[tuple[str, StrPath]] = (),
    check: bool = False,
    strict: bool = False,
    force: bool = False,
    limits: Limits | None = None,
) -> Manifest:
    """Write the folder's `d4r-kernels.txt`, or with `check` compare with it. `owners` are (glob, library) pairs."""
    folder, limits = os.fspath(folder), limits or Limits()
    general = path_list(libraries)
    rules = [(glob, os.fspath(library)) for glob, library in owners]
    every_library = list(dict.fromkeys([*general, *(library for _, library in rules)]))
    path = os.path.join(folder, _FILE_NAME)
    if not check:
        refuse_inputs(path, every_library)
        refuse_replacing(path, "manifest", _is_earlier, force=force)
    digests = [(os.path.basename(each), _sha256(each)) for each in every_library]
    files = _replacements(folder, check)
    stored = _read(path) if check else None
    if not (files or check):
        raise _refusal([f"{folder} holds no .hsaco files"], check)

    try:
        defined = [definition for library in every_library for definition in _definitions(library, files, limits)]
    except ReadError as error:
        raise _refusal([str(error)], check) from None
    allowed = {name: _authorities(name, general, rules) for name in files}
    authorised = (definition for definition in defined if definition.library in allowed[definition.name])
    accepted = {name: list[_Definition]() for name in files} | grouped(authorised, lambda definition: definition.name)
    pinned = [definition for name in files for definition in accepted[name]]

    hashes = {name: {definition.hash for definition in accepted[name]} for name in files}
    advice = {name: _advice(name, allowed[name], defined, rules) for name in files if not hashes[name]}
    replacements = {name: _sha256(file) for name, file in files.items()}
    faults = [fault for name, file in files.items() for fault in _faults(name, file, accepted[name], limits)]
    warnings = list(dict.fromkeys(_unreadable_by_d4r(pinned)))
    if advice and not check:
        raise _refusal([f"no DLL defines {name}: {text}" for name, text in advice.items()], check)
    changed = {} if stored is None else dict(_changes(stored, hashes, replacements, advice))
    if faults and strict:
        raise _refusal([*faults, *(f"{name}: {change}" for name, change in changed.items())], check)

    if stored is None:
        write_file(path, _render(hashes, digests, replacements))
    elif stored.hashes and not stored.replacements:
        warnings.append(f"{path} records no hashes of the replacements, so only the PTX was compared")
    pins = sorted(collected(((pin.name, pin.hash), escaped(pin.library)) for pin in pinned).items())
    rows = [Pin(name=name, hash=digest, libraries=tuple(dict.fromkeys(own))) for (name, digest), own in pins]
    return Manifest(path=escaped(path), rows=tuple(rows), changed=changed, warnings=(*faults, *warnings))


def _refusal(reasons: Sequence[str], check: bool) -> RefusedError:
    first = RefusedError(reasons[0] if check else f"{reasons[0]}; nothing was written")
    return noted(first, *(f"gpubin: {reason}" for reason in reasons[1:]))


def _sha256(path: str) -> str:
    check_input(path)
    with opening(path):
        return file_sha256(path)


def _replacements(folder: str, check: bool) -> dict[str, str]:
    with opening(folder):
        names = sorted(name for name in os.listdir(folder) if name.endswith(".hsaco"))
    files = {name.removesuffix(".hsaco"): os.path.join(folder, name) for name in names}
    for name, file in files.items():
        if not _LOADABLE_NAME.fullmatch(name):
            why = "d4r's loader reads only names of up to 127 ASCII characters, with no spaces"
            raise _refusal([f"{escaped(file)}: {why}"], check)
    return files


def parse_owner(written: str) -> tuple[str, str]:
    glob, _, library = written.partition("=")
    if not (glob and library):
        raise UsageError(f"--owner takes GLOB=LIB, such as 'attention_*=fast.dll', not {written!r}")
    return glob, library


def _is_owned(name: str, rules: Sequence[tuple[str, str]]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in [RR_NAMES, *(glob for glob, _ in rules)])


def _authorities(name: str, general: Sequence[str], rules: Sequence[tuple[str, str]]) -> list[str]:
    """The only libraries that may authorise this name. There is no falling back from one kind to the other."""
    if _is_owned(name, rules):
        return [library for glob, library in rules if fnmatch.fnmatchcase(name, glob)]
    # A shell's `*.dll` easily includes an owner, which must still authorise no other name.
    return [library for library in general if not any(same_file(library, owner) for _, owner in rules)]


def _advice(name: str, allowed: Sequence[str], defined: list[_Definition], rules: Sequence[tuple[str, str]]) -> str:
    elsewhere = [definition.library for definition in defined if definition.name == name]
    if fnmatch.fnmatchcase(name, RR_NAMES):
        how = "with --rr-dll"
    elif _is_owned(name, rules):
        how = f"with --owner '{name}=LIB'"
    else:
        how = "as a plain argument, and not as an owner" if rules else "as an argument"
    fix = f"give the library that it was written for {how}, or remove {name}.hsaco"
    if elsewhere:
        return f"{elsewhere[0]} has it but may not authorise it; {fix}"
    return f"it is not an .entry in {', '.join(allowed)}; {fix}" if allowed else fix


def _layout(params: Iterable[Param]) -> str:
    return ", ".join(f"{param.size} bytes at {param.offset}" for param in params if not param.hidden) or "nothing"


def _faults(name: str, file: str, originals: list[_Definition], limits: Limits) -> Iterator[str]:
    """What is wrong with a replacement. One that cannot be read, as an empty file cannot, is taken on trust."""
    with binary.open(file, limits=limits) as replacement:
        for found in replacement.objects(kind="amdgpu"):
            try:
                kernel = next((each for each in found.kernels(params=True) if each.name == name), None)
            except ReadError:
                continue
            if kernel is None:
                yield f"{found.file} has no kernel called {name}"
            elif kernel.params is not None:
                own = _layout(kernel.params)
                for other in sorted({_layout(each.params) for each in originals if each.params is not None} - {own}):
                    yield f"the parameters of {name} differ: {found.file} takes {own}, but the PTX entry takes {other}"


def _unreadable_by_d4r(found: Iterable[_Definition]) -> Iterator[str]:
    for module in found:
        if module.codec == "zstd":
            yield f"{module.location}: the PTX of {module.name} is zstd-compressed, which d4r's loader does not decode"


def _changes(
    stored: _ManifestFile, hashes: Mapping[str, set[str]], replacements: Mapping[str, str], advice: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    for name in sorted({*stored.hashes, *hashes}):
        found = []
        if name not in hashes:
            found.append(f"its replacement {name}.hsaco is gone")
        elif name not in stored.hashes:
            found.append("it has a replacement but is not in the manifest")
        elif name in advice:
            found.append(f"no DLL defines {name}: {advice[name]}")
        # A manifest may list more, for versions of the library that were not given now.
        elif new := sorted(hashes[name] - stored.hashes[name]):
            found.append(f"its PTX has changed: {new[0]} is not in the manifest")
        if name in replacements and stored.replacements.get(name, replacements[name]) != replacements[name]:
            found.append("its replacement has changed")
        if found:
            yield name, "; ".join(found)


def _render(
    hashes: Mapping[str, Iterable[str]], libraries: Iterable[tuple[str, str]], replacements: Mapping[str, str]
) -> bytes:
    lines = [
        f"# gpubin-manifest version {_NEWEST}",
        "# Each row is a kernel, and the FNV-1a 64 hash of a PTX module that it may replace.",
    ]
    for name, digest in sorted(set(libraries)):
        lines.append(f"# library {name.encode('unicode_escape').decode()[:_LONGEST_LIBRARY_NAME]} sha256 {digest}")
    lines += [f"# replacement {name}.hsaco sha256 {replacements[name]}" for name in sorted(replacements)]
    lines += [f"{name} {digest}" for name in sorted(hashes) for digest in sorted(hashes[name])]
    return "\n".join([*lines, ""]).encode()


def _is_earlier(path: str) -> bool:
    """One of gpubin's, even if damaged, or one that d4r's own tool wrote."""
    return _VERSION.search(saved_text(read_bytes(path, 4096))) is not None or bool(_read(path).hashes)


def _read(path: str) -> _ManifestFile:
    try:
        data = read_bytes(path)
    except OSError as error:
        raise InputError(f"{path}: cannot open: {cause(error)}; write it first, without --check") from None
    stored = _ManifestFile({}, {})
    for number, line in enumerate(map(str.strip, saved_text(data).splitlines()), 1):
        if (version := _VERSION.fullmatch(line)) and int(version[1]) > _NEWEST:
            raise InputError(too_new(path, "manifest", int(version[1]), _NEWEST))
        if replacement := _REPLACEMENT.fullmatch(line):
            stored.replacements[replacement[1]] = replacement[2]
        elif line and not line.startswith("#"):
            if (row := _ROW.fullmatch(line)) is None:
                wanted = "a kernel's name and 16 hex digits"
                raise InputError(f"{path}: line {number}: expected {wanted}, not {line[:80]!r}")
            stored.hashes.setdefault(row[1], set()).add(f"{int(row[2], 16):016x}")
    return stored


def fnv1a_64(data: bytes) -> int:
    try:
        import fnv_c
    except ImportError:
        value = 0xCBF29CE484222325
        for byte in data:
            value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
        return value
    return int(fnv_c.fnv1a_64(data))


def _definitions(path: str, names: Collection[str], limits: Limits) -> Iterator[_Definition]:
    """Where the library defines these kernels. Raises `ReadError` if any PTX in it cannot be read.

    d4r's loader is more lenient than the walk: it takes any kind-1 entry of any fatbinary, wherever it lies.
    """
    decoder = Decoder()
    with contextlib.closing(Inventory([path], Options(limits=limits), None)) as inventory:
        for entry in _ptx_entries(inventory):
            location, decoded = entry.stream.span.location(), decoder.decode(entry.stream)
            module = decoded[entry.start or 0 :][: entry.decoded_size].tobytes().rstrip(b"\0")
            if defined := sorted(ptx.entry_names(module).intersection(names)):
                digest, params = f"{fnv1a_64(module):016x}", _params(Span.of(module, location), limits)
                for name in defined:
                    yield _Definition(name, digest, path, location, entry.stream.codec, params.get(name))


def _params(module: Span, limits: Limits) -> dict[str, tuple[Param, ...] | None]:
    try:
        contents = ptx.read(module, Detail(params=True), limits.meter(module))
    except ReadError:
        return {}
    return {kernel.name: kernel.params for kernel in contents.kernels}


def _ptx_entries(inventory: Inventory) -> Iterator[Entry]:
    for part in inventory.parts():
        if part.span is None or part.archive or not part.containers:
            # What the walk could not get into may hold a definition. Its complaints about fatbinaries are not ours.
            for problem in part.problems:
                raise ReadError(problem.location, problem.message)
        if part.span is None or part.archive:
            continue
        if part.is_gpu_file and [each.kind for each in part.objects if each.flags is None] == ["ptx"]:
            yield part.containers[0].entries[0]
            continue
        entries = [entry for container in _fatbins(part.span) for entry in _entries(container, inventory.limits)]
        budget = Budget(inventory.limits, part.size)
        admitted = budget.admit([(entry.stream.span.size, entry.stream.size) for entry in entries])
        for entry, fits in zip(entries, admitted, strict=True):
            inventory.limits.check_unit(entry.stream.span.location(), entry.stream.size)
            if not fits:
                raise budget.refusal(entry.stream.span.location())
        yield from entries


def _fatbins(span: Span) -> Iterator[Span]:
    position = 0
    while position < span.size:
        hit = _FATBIN.search(span.peek(CHUNK + _OVERLAP, position))
        if hit is None or hit.start() >= CHUNK:
            position += CHUNK
            continue
        position += hit.start()
        _, _, header_size, size = span.unpack(fatbin.HEADER, position, "fatbinary header")
        yield span.sub(position, header_size + size, "fatbinary")
        position += header_size + size


def _entries(container: Span, limits: Limits) -> Iterator[Entry]:
    for header, record in fatbin.records(container, limits.meter(container)):
        if header.kind not in (fatbin.PTX, fatbin.GROUP):
            continue
        for entry in fatbin.record_entries(header._replace(version=fatbin.ENTRY_VERSION), record):
            if entry.problem is not None and entry.kind != "cubin":
                raise DamageError(entry.problem.location, entry.problem.message)
            if entry.kind == "ptx":
                yield entry
