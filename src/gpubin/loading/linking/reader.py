"""From the inputs to the record of each environment among them."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial

from msgspec import structs
from packaging.utils import canonicalize_name

from gpubin import registry
from gpubin.inventory.inventory import Inventory
from gpubin.io.limits import Limits
from gpubin.io.span import escaped
from gpubin.iterables import collected, grouped
from gpubin.loading.host import EnvironmentRecord, HostFile, PackageRecord
from gpubin.loading.linking import installed, known, python
from gpubin.loading.linking.installed import Occupant
from gpubin.loading.linking.layouts import PythonLayout, System, layouts, python_for, systems, top_of
from gpubin.loading.linking.libraries import Libraries
from gpubin.loading.linking.search import search_of
from gpubin.loading.records import LibraryRecord, Provenance, Records
from gpubin.packages import dpkg, pip
from gpubin.packages.conda import CONDA
from gpubin.packages.package import Package

_C_LIBRARY = "libc.so.6"
_PROCESSORS = {"elf-2-1-62": "x86_64", "elf-2-1-183": "aarch64", "pe-34404": "AMD64", "pe-43620": "ARM64"}


def with_environments(inventory: Inventory, records: Records) -> Records:
    inventory.dismiss_workers()
    return structs.replace(records, environments=tuple(environments(systems(inventory), records, inventory.limits)))


def environments(among: Iterable[System], records: Records, limits: Limits) -> Iterator[EnvironmentRecord]:
    for system in among:
        reading = _Reading(system, records, limits)
        taken, found = set[str](), list[EnvironmentRecord]()
        for layout in layouts(system):
            occupants = installed.packages_in(system.files, layout, reading.programs)
            taken.update(path for occupant in occupants for path in occupant.libraries)
            found += reading.environment(layout, occupants)
        yield from found
        yield from reading.environment(PythonLayout(None, []), reading.outside_python(taken, has_python=bool(found)))


class _Reading:
    def __init__(self, system: System, records: Records, limits: Limits) -> None:
        self._system, self._files, self._is_whole = system, system.files, system.kind in ("image", "root")
        with_code = {one.location: one for one in records.libraries if not (one.is_set or one.is_cache)}
        self._libraries = Libraries(system.files, with_code, limits)
        paths = {part.location: path for path, part in system.files.inputs.items()}
        self._rows: list[tuple[str, Provenance]] = [
            (self._files.place(paths[first]), origin)
            for origin, first in (
                *((library, library.parts[0]) for library in records.libraries),
                *(
                    (origin, origin.location)
                    for origin in (*records.libraries, *records.support, *records.compiler_users, *records.damage)
                ),
            )
            if first in paths
        ]
        self.programs = {location.name for location in with_code if "." not in location.name}
        self._listing = cache(self._files.names)
        self._conda_tool = cache(partial(installed.conda_tool, self._files))
        # On disk the other inputs may belong to other environments.
        self._loose = [
            path for path, part in system.files.inputs.items() if part.host and self._is_whole and "/stubs/" not in path
        ]

    def outside_python(self, taken: set[str], *, has_python: bool) -> list[Occupant]:
        """Debian's packages with GPU code, and in an image each folder of such code that no package lists."""
        files = self._files
        rest = {path: one for path, one in self._rows if path not in taken and self._libraries.describe(path).code}
        names = {one.project for path, one in rest.items() if one.project and dpkg.SYSTEM_PATH.match(path[1:])}
        owners = (one for one in dpkg.DPKG.installed(files, "/") if one.name in names) if names else ()
        found = installed.with_libraries(
            files, [Occupant(one) for one in owners if one.record.endswith(".list")], self.programs
        )
        loose = [path for path, origin in rest.items() if not origin.project and self._is_whole]
        for folder, paths in grouped(loose, posixpath.dirname).items():
            whole = Package(dpkg.DPKG, folder, "", "/", None, "", None)
            found.append(Occupant(whole, libraries={path: path for path in paths}, may_be_plugin=has_python))
        return found

    def environment(self, layout: PythonLayout, occupants: list[Occupant]) -> Iterator[EnvironmentRecord]:
        linked = {path: self._libraries.dependencies(path) for occupant in occupants for path in occupant.libraries}
        machines = Counter((own.machine, own.is_windows) for own in linked.values() if own.machine)
        [((machine, is_windows), _)] = machines.most_common(1) or [(("", False), 0)]
        for occupant in occupants:
            own = (path for path in occupant.libraries if machine and linked[path].machine in (machine, ""))
            occupant.libraries = {path: "" for path in own if not _is_for_another_python(path, layout.python)}
        platform = pip.SYSTEM_MARKERS[is_windows] | {"platform_machine": _PROCESSORS.get(machine, "")}
        platform |= {"python_version": layout.python, "python_full_version": layout.python} if layout.python else {}
        names = {name for occupant in occupants for name in (occupant.name, *occupant.aliases)}
        packages = {occupant: self._package(occupant, platform, names) for occupant in occupants}
        if not (for_gpus := self._for_gpus(packages)):
            return

        theirs = [self._libraries.describe(path) for occupant in for_gpus for path in occupant.libraries]
        search = search_of(self._system, layout, is_windows=is_windows)
        interpreter = self._interpreter(layout, machine)
        mapped = (
            list(map(self._files.place, self._files.inputs)) if self._system.kind == "process" else search.preloaded
        )
        start = [*map(self._libraries.describe, [*filter(None, [interpreter]), *mapped])]
        start += map(self._libraries.with_names_opened, theirs)
        composed = [name for one in for_gpus for name in _names_composed(packages[one], is_windows)]
        paths = [*(path for occupant in occupants for path in occupant.libraries), *self._loose]
        listed = [(posixpath.basename(path), path) for path in paths]
        folders = [*search.library_path, *search.folders, *search.toolkit_folders]
        found, asked = self._within_reach(start, {_C_LIBRARY, *composed}, [*listed, *search.cache], folders, machine)
        files = {file.path: file for file in self._libraries.with_symbols(found)}
        cached = ((name, self._files.place(path)) for name, path in reversed(search.cache) if name in asked)
        has_system = any(file.name == _C_LIBRARY for file in found) or "ld-musl" in " ".join(self._listing("/lib"))
        yield EnvironmentRecord(
            prefix=layout.prefix,
            is_windows=is_windows,
            is_image=self._is_whole,
            is_planned=self._system.kind == "planned",
            system="known" if has_system and not is_windows else "bare" if is_windows or self._is_whole else "unseen",
            interpreter=interpreter,
            mapped=tuple(mapped),
            library_path=tuple(search.library_path),
            cache={name: path for name, path in cached if path in files},
            folders=tuple(search.folders),
            toolkit_folders=tuple(search.toolkit_folders),
            packages=tuple(self._finished(one, packages[one], files, asked, one in for_gpus) for one in occupants),
            files=tuple(files.values()),
        )

    def _package(self, occupant: Occupant, platform: Mapping[str, str], names: set[str]) -> PackageRecord:
        package = occupant.package
        own = {canonicalize_name(name) for name in (occupant.name, *occupant.aliases)}
        # A wheel can install outside its site-packages.
        top = top_of(package.base).rstrip("/") + "/"
        inside = (origin for path, origin in self._rows if path.startswith(top))
        rows = dict.fromkeys(origin for origin in inside if canonicalize_name(origin.project or "") in own)
        code = {vendor for row in rows if isinstance(row, LibraryRecord) for vendor in row.vendors}
        inputs = [self._libraries.describe(path).location for path in occupant.libraries]
        return PackageRecord(
            name=occupant.name,
            version=escaped(package.version),
            aliases=tuple(alias for alias in occupant.aliases if alias != occupant.name),
            installer=self._installer(package) if package.record else "",
            site=package.base,
            needs=tuple(installed.needs_of(self._files, package, platform, names)),
            is_input=bool(rows) or any(inputs) or package.record in self._files.inputs,
            places=tuple(dict.fromkeys(row.location for row in rows)),
            code=tuple(sorted(code)),
            overwritten=occupant.overwritten,
            may_be_plugin=occupant.may_be_plugin,
            lost=_lost(occupant, {one for path in occupant.overwritten for one in self._libraries.describe(path).code}),
        )

    def _installer(self, package: Package) -> str:
        if package.manager is pip.PIP:
            return "uv" if pip.installer(self._files, package) == "uv" else "pip"
        return self._conda_tool(package.base) if package.manager is CONDA else package.manager.name

    def _for_gpus(self, packages: Mapping[Occupant, PackageRecord]) -> list[Occupant]:
        """Those that have or may have had GPU code, that the table knows, or that require or link to such code."""
        files = {occupant: list(map(self._libraries.describe, occupant.libraries)) for occupant in packages}
        with_code = {file.own_name or file.name for own in files.values() for file in own if file.code}
        holders = {package.name for package in packages.values() if package.code and not known.is_listed(package)}
        parts = [pattern for package in packages.values() if (pattern := known.package(package).parts)]

        def is_for_gpus(name: str) -> bool:
            return bool(name in with_code or known.vendor_needing(name) or known.framework_with(name))

        return [
            occupant
            for occupant, package in packages.items()
            if package.code
            or package.lost
            or occupant.gone
            or any(need.name in holders and not need.for_extras for need in package.needs)
            or known.is_listed(package)
            or any(re.fullmatch(pattern, package.name) for pattern in parts)
            or any(file.code or any(map(is_for_gpus, file.needed)) for file in files[occupant])
        ]

    def _interpreter(self, layout: PythonLayout, machine: str) -> str | None:
        tops = [layout.prefix, *map(top_of, layout.sites)]
        names = [f"python{layout.python}", "python3", "python"] if layout.sites else []
        paths = (self._files.real(f"{top}/bin/{name}") for top in filter(None, tops) for name in names)
        return next((path for path in paths if machine and self._libraries.dependencies(path).machine == machine), None)

    def _within_reach(
        self,
        start: list[HostFile],
        asked: set[str],
        listed: Iterable[tuple[str, str]],
        folders: list[str],
        machine: str,
    ) -> tuple[list[HostFile], set[str]]:
        """Every file that has a name which one of them asks for, wherever some loader might look. Also those names."""
        fold = str.lower if any(self._libraries.dependencies(file.path).is_windows for file in start) else str
        by_name = collected((fold(name), path) for name, path in listed)
        found, fresh, searched, tried = dict[str, HostFile](), start, set[str](), set[str]()
        while fresh:
            found |= {file.path: file for file in fresh}
            asked |= {name for file in fresh for name in (*file.needed, *file.opens, *known.parts_of(file.name))}
            folders = [*folders, *(one for file in fresh for one in (*file.rpath, *(file.runpath or ()), file.folder))]
            for folder in (folder for folder in dict.fromkeys(folders) if folder not in searched):
                for name in self._listing(folder):
                    by_name.setdefault(fold(name), []).append(posixpath.join(folder, name))
            searched.update(folders)
            # The driver is taken to be there, so whatever has its name here is beside the point.
            names = (name for name in sorted(asked) if known.role_of(name) != "driver")
            paths = [path for name in names for path in ([name] if name.startswith("/") else by_name.get(name, ()))]
            new = dict.fromkeys(self._files.place(path) for path in paths if path not in tried)
            tried.update(paths)
            # The loader passes over a library for another processor, and stops at anything else.
            present = (path for path in new if path not in found and self._files.status(path))
            fits = (path for path in present if self._libraries.dependencies(path).machine in (machine, ""))
            fresh = list(map(self._libraries.describe, fits))
        return list(found.values()), asked

    def _finished(
        self,
        occupant: Occupant,
        package: PackageRecord,
        files: Mapping[str, HostFile],
        asked: set[str],
        is_for_gpus: bool,
    ) -> PackageRecord:
        own = [files[path] for path in occupant.libraries if path in files]
        gone = [
            path
            for path in occupant.gone
            if is_for_gpus or not asked.isdisjoint((name := posixpath.basename(path), name.lower()))
        ]
        package = structs.replace(package, files=tuple(file.path for file in own), gone=tuple(gone))
        if not (is_for_gpus or own or _requires_vendors(package)) or known.is_vendors(package.name):
            return package
        code = python.read(self._files, occupant.package, own, {*asked, *map(posixpath.basename, gone)})
        return structs.replace(
            package, python=structs.replace(code, module=known.package(package).module or code.module)
        )


def _requires_vendors(package: PackageRecord) -> bool:
    return any(known.is_vendors(need.name) and not need.for_extras for need in package.needs)


def _is_for_another_python(path: str, version: str | None) -> bool:
    return bool(version) and python_for(path) not in (None, version)


def _lost(occupant: Occupant, now_for: set[str]) -> tuple[str, ...]:
    """The vendors of the libraries that are gone. `now_for` has those of the files that took their places."""
    own, theirs = known.tags_in(occupant.name), set[str]().union(*map(known.tags_in, occupant.overwritten.values()))
    if not own:
        # Of two builds, the one that does not say what it is for is the other kind.
        own = set(registry.index().vendors) if "cpu" in theirs else set() if theirs else now_for
    return tuple(sorted(own - {"cpu"})) if occupant.overwritten or (occupant.gone and not occupant.libraries) else ()


def _names_composed(package: PackageRecord, is_windows: bool) -> Iterator[str]:
    """All that it may put together from a stem and a version."""
    for library in filter(None, map(known.library, known.package(package).opens or ())):
        majors = {major for own in library.majors.values() for major in own}
        yield from (library.file_name(major, is_windows=is_windows) for major in majors)
