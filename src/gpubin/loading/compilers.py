"""The libraries and packages that compile their kernels at run time, and so may have no GPU code to show."""

from collections.abc import Iterator

from gpubin.inventory import linkage
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.memory import facts
from gpubin.inventory.objects import Part
from gpubin.loading.linking import known
from gpubin.loading.origins import Origins
from gpubin.loading.records import CompilerUser


def users(inventory: Inventory, origins: Origins) -> Iterator[CompilerUser]:
    for part in inventory.parts():
        location = part.location
        if part.host and part.library is part:
            for vendor, name in linkage.compilers([location.name, *linkage.dependencies(part).needed]):
                linked = "" if name == location.name else name
                calls = _calls(part, inventory) if linked else ()
                yield CompilerUser(vendor=vendor, compiler=linked, calls=calls, **origins.fields(location))
        # A package that is all Python has no library to stand for it.
        elif (location.member or location.file).endswith("METADATA") and (package := origins.owner(location)):
            for vendor in known.project(package.name).compiles:
                yield CompilerUser(vendor=vendor, **origins.fields(location))


def _calls(part: Part, inventory: Inventory) -> tuple[str, ...]:
    calls: tuple[str, ...] | None = facts.recall(part, "compiler calls")
    if calls is None and (symbols := linkage.symbols(part, inventory.limits)):
        calls = tuple(sorted(name for own in symbols.imports.values() for name in own if "rtcGet" in name))
        facts.keep(part, "compiler calls", calls)
    return calls or ()
