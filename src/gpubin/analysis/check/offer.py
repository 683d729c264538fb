"""Which containers `precompile` can give machine code for a GPU, and the command that `check` offers for them."""

import os
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from gpubin.analysis.check.result import Verdict
from gpubin.hosts.elf import read as elf
from gpubin.inventory.objects import CodeObject, entry_of
from gpubin.inventory.parts import Container, Part
from gpubin.loading.gpus import oldest_level, vendor_of
from gpubin.loading.groups import Library, Unit
from gpubin.loading.samples import Evidence
from gpubin.loading.select import Outcome, fits, is_jit
from gpubin.model import Gpu
from gpubin.vendors.interface import Image
from gpubin.vendors.precompiler import Order, Precompiler

_OFFER = "add machine code with: "
Homes = Mapping[CodeObject, tuple[Part, Container]]


class Task(NamedTuple):
    container: Container
    source: CodeObject
    compiler: Precompiler
    order: Order
    arguments: tuple[str, ...]


def homes_in(library: Library) -> Homes:
    return {image: (part, each) for part in library.parts for each in part.containers for image in each.objects}


def task_for(unit: Unit, outcome: Outcome, gpu: Gpu, evidence: Evidence, homes: Homes) -> Task | str | None:
    """What to compile, or why its source is of no use. None if it needs nothing, or has no source for the GPU."""
    vendor = vendor_of(gpu)
    if vendor.precompiler is None or outcome.result == "native":
        return None
    compiler, level = vendor.precompiler(), vendor.software.installed(gpu) if vendor.software else None
    if outcome.image and not is_jit(outcome.image) and outcome.need and outcome.need.at_least <= (level or 0):
        # Nothing says that the driver refuses the machine code which is there.
        return None
    usable = [image for image, fit in fits(unit, gpu, evidence) if fit.runs]
    source = next((image for image in usable if image.kind == compiler.reads), None)
    if source is None or source not in homes:
        return None
    part, container = homes[source]
    if obstacle := _obstacle(part, container):
        return obstacle
    # The source shows which runtime the library has. Machine code may have been added by another toolkit.
    version = evidence.version(source)
    described = Image(source.kind, source.target, version, registered=unit.registered)
    runtime = vendor.software.runtime_need(described) if vendor.software else None
    if level and runtime and runtime.at_least > level:
        return f"{runtime.cause} needs driver {runtime.at_least} or newer, whatever code it is given"
    rivals = [image.target or "" for image in usable if not is_jit(image)]
    target = compiler.target(source.target or "", gpu.target, rivals)
    arguments = compiler.arguments(entry_of(source).options, target)
    if isinstance(arguments, str):
        return arguments
    return Task(container, source, compiler, Order(version, target, level or _floor(described, gpu)), tuple(arguments))


def _floor(source: Image, gpu: Gpu) -> int | None:
    """The oldest driver on which the source works. A driver prefers machine code, so that must ask for no more."""
    software = vendor_of(gpu).software
    return max(software.need(source).at_least if software else 0, oldest_level(gpu)) or None


def _obstacle(part: Part, container: Container) -> str | None:
    if container.format is None or container.format.rewrite is None:
        return "it is in no container that could also hold machine code"
    if container.found_by == "search":
        return "it lies among the file's other data, where it cannot grow"
    if part.host not in (None, elf.FORMAT):
        return "it is in a Windows file, and only ELF files can be made larger"
    if not part.can_be_written:
        return "it is in a kind of archive that gpubin cannot write"
    return None


def with_offer(
    row: Verdict, outcomes: Mapping[Unit, Outcome], library: Library, gpu: Gpu, evidence: Evidence
) -> Verdict:
    """The command comes last in `workaround`, so that it runs to the end of the text."""
    if row.verdict == "native" or library.is_cache or vendor_of(gpu).precompiler is None:
        return row
    # It must mend what decided the verdict: where something fails, a faster start is no way out.
    deciding = {unit: each for unit, each in outcomes.items() if each.result == row.verdict.replace("partial", "none")}
    if not all(each.image for each in deciding.values()) or not os.path.exists(row.file):
        return row
    homes = homes_in(library)
    tasks = (task_for(unit, outcome, gpu, evidence, homes) for unit, outcome in deciding.items())
    task = next((each for each in tasks if isinstance(each, Task) and each.compiler.package(each.order)), None)
    if task is None:
        return row
    words = [os.path.join(os.curdir, row.file) if row.file.startswith("-") else row.file, "--for", gpu.target]
    words += ["--driver", str(task.order.level)] if gpu.driver or gpu.release else []
    # An installed library is of use only where it is.
    words += ["--in-place"] if row.package and row.member is None else ["-o", "precompiled/"]
    offer = f"{_OFFER}gpubin precompile {shlex.join(words)}"
    return structs.replace(row, workaround=", or ".join(filter(None, [row.workaround, offer])))


def words_and_command(row: Verdict) -> tuple[str | None, str | None]:
    """The two parts of `workaround`, of which a command must not be wrapped."""
    words, offer, command = (row.workaround or "").partition(_OFFER)
    return (words + offer).rstrip() or None, command or None
