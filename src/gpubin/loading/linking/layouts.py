"""Finding the environments among the inputs. A wheel, packed or not, and a lone library are in none."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from gpubin.inventory.inputs import Process
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import Part
from gpubin.io.output import is_within, read_bytes
from gpubin.io.span import escaped
from gpubin.iterables import grouped
from gpubin.loading.linking.files import Disk, Files, Members
from gpubin.loading.origins import unescaped
from gpubin.packages.environment import first_prefix
from gpubin.packages.pip import venv_settings
from gpubin.packages.tree import folders_above, tree_path

_SITE = re.compile(r"(.*)/[^/]+\.(?:dist|egg)-info/(?:RECORD|METADATA|PKG-INFO)$")
_CONDA = re.compile(r"(.*)/conda-meta/[^/]+\.json$")
_MAPPED_FROM_SITE = re.compile(r"(.*?/(?:site|dist)-packages)/")
_PYTHON = re.compile(r"/python(3\.\d+)t?/")


class System(NamedTuple):
    files: Files
    kind: Literal["machine", "process", "image", "root", "tarball", "planned"]
    """A root is a whole system's files, with no Env. A tarball has only some of them. A planned one has wheels as
    they would be installed."""
    variables: Mapping[str, str]


class PythonLayout(NamedTuple):
    prefix: str | None
    sites: list[str]
    """The folders of Python packages, those that hide the others first."""

    @property
    def python(self) -> str | None:
        return next(filter(None, map(python_in, self.sites)), None)


def systems(inventory: Inventory) -> Iterator[System]:
    by_parent = grouped(inventory.parts(), lambda part: part.parent)
    for archive, members in by_parent.items():
        if archive and archive.unpacked:
            files = Members({f"/{part.location.inner}": part for part in members}, archive.unpacked.tree)
            if (variables := archive.unpacked.variables) is not None:
                yield System(files, "image", _parsed(variables))
            else:
                yield System(files, "root" if _is_root(files, "") else "tarball", {})
    on_disk, machine, shared = by_parent.get(None, []), Disk({}), dict[str, Part]()
    for folder in (given for given in inventory.inputs if isinstance(given, str) and os.path.isdir(given)):
        top, start = machine.real(folder).rstrip("/"), os.path.join(escaped(folder), "")
        is_root = top and _is_root(machine, top)
        base, inside = "/" if is_root else f"{top}/", ((part.location.file, part) for part in on_disk)
        own = {base + tree_path(unescaped(file[len(start) :])): part for file, part in inside if file.startswith(start)}
        if is_root:
            yield System(Disk(own, top), "root", {})
        else:
            shared |= own
    if shared:
        yield System(Disk(shared), "machine", os.environ)
    for pid in (given.pid for given in inventory.inputs if isinstance(given, Process)):
        named = [given for given in inventory.inputs if isinstance(given, str)]
        mapped = (part for part in on_disk if not any(is_within(part.location.file, path) for path in named))
        seen = Disk({part.location.file: part for part in mapped if part.host}, f"/proc/{pid}/root")
        yield System(seen, "process", _variables_of(pid))


def _is_root(files: Files, top: str) -> bool:
    return any(files.status(f"{top}/{path}") for path in ("etc/ld.so.cache", "etc/os-release", "var/lib/dpkg/status"))


def _parsed(variables: Iterable[str]) -> dict[str, str]:
    return {name: value for name, _, value in (variable.partition("=") for variable in variables)}


def _variables_of(pid: int) -> dict[str, str]:
    try:
        return _parsed(os.fsdecode(read_bytes(f"/proc/{pid}/environ")).split("\0"))
    except OSError:
        return {}


def layouts(system: System) -> Iterator[PythonLayout]:
    files = system.files
    pattern, clue = (_MAPPED_FROM_SITE, "-packages/") if system.kind == "process" else (_SITE, "-info/")
    seen = {found[1] or "/": None for path in files.inputs if clue in path and (found := pattern.match(path))}
    sites = [site for site in dict.fromkeys(map(files.real, seen)) if _is_installed(files, site)]
    # Packages carry copies of others, with their records.
    sites = [site for site in sites if not any(up.endswith("-packages") for up in folders_above(site))]
    by_prefix = grouped(sites, lambda site: _prefix_of(files, site))
    records = (path for path in files.inputs if "/conda-meta/" in path)
    for prefix in {found[1] or "/": None for path in records if (found := _CONDA.match(path))}:
        by_prefix.setdefault(files.real(prefix), [])
    without = by_prefix.pop(None, [])
    for prefix, own in by_prefix.items():
        layout = PythonLayout(prefix, own)
        yield layout._replace(sites=list(dict.fromkeys([*own, *_sites_of_base(files, layout)])))
    for own in grouped(without, lambda site: python_in(site) or site).values():
        # A user's own folder comes before the interpreter's.
        yield PythonLayout(None, sorted(own, key=lambda site: "/.local/" not in site))


def top_of(path: str) -> str:
    """The folder that a path in site-packages was installed under, or else the path."""
    return re.sub(r"(?is)/lib(?:64)?/(?:python[^/]*/)?\w+-packages(?:/.*)?$", "", path)


def python_in(site: str) -> str | None:
    return (found := _PYTHON.search(site)) and found[1]


def python_for(path: str) -> str | None:
    """The version that an extension module's name says it is for."""
    return (tag := re.search(r"\.cpython-3(\d+)", posixpath.basename(path))) and f"3.{tag[1]}"


def _is_installed(files: Files, site: str) -> bool:
    """conda's cache and an unpacked Debian package have folders of the same name as installed ones."""
    if any(
        files.status(f"{up}/{mark}") for up in folders_above(site) for mark in ("info/index.json", "DEBIAN/control")
    ):
        return False
    records = (name for name in files.names(site) if name.endswith(".dist-info"))
    return site.endswith("-packages") or any(files.status(f"{site}/{name}/INSTALLER") for name in records)


def _prefix_of(files: Files, site: str) -> str | None:
    above = list(folders_above(site))[:3] if site.endswith("-packages") else []
    return first_prefix(files, above)


def home_of(files: Files, prefix: str | None) -> tuple[str | None, bool]:
    """The folder of a virtual environment's base interpreter, and whether its packages are within reach."""
    settings = venv_settings(files, prefix) if prefix else {}
    home = settings.get("home", "").replace("\\", "/")
    return home or None, settings.get("include-system-site-packages", "").lower() == "true"


def _sites_of_base(files: Files, layout: PythonLayout) -> list[str]:
    home, is_shared = home_of(files, layout.prefix)
    if not home or not is_shared:
        return []
    base, own = posixpath.dirname(home), f"python{layout.python}"
    folders = (f"local/lib/{own}", f"local/lib64/{own}", f"lib/{own}", f"lib64/{own}", "lib/python3")
    sites = [f"{base}/{folder}/{kind}-packages" for folder in folders for kind in ("site", "dist")]
    return [files.real(site) for site in (f"{home}/Lib/site-packages", *sites) if files.names(site)]
