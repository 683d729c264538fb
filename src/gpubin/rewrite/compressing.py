"""Which codec each image may be compressed with, so that whatever read it before still does."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.libraries import Unit
from gpubin.inventory.objects import CodeObject, entry_of, kind_of
from gpubin.inventory.parts import Container, Part
from gpubin.io.limits import Limits
from gpubin.io.units import listed
from gpubin.model import Gpu
from gpubin.vendors.interface import ContainerFormat, Image, Software, Vendor


class Choices(NamedTuple):
    codecs: dict[CodeObject, str]
    raised: dict[Container, str]
    """For a container that will need a newer driver than its library did, a phrase that says which."""


def choose(
    part: Part,
    kept: Mapping[Container, set[CodeObject]],
    gpus: Sequence[Gpu],
    driver: int | None,
    evidence: Evidence,
    limits: Limits,
) -> Choices:
    choices = Choices({}, {})
    for form in {container.format for container in kept}:
        if form is None or _is_read_by_its_host(part, form, limits):
            continue
        own = [container for container in kept if container.format is form and not container.relocatable]
        images = {each: _described(each, container, evidence) for container in own for each in container.objects}
        readable = form.codecs(list(images.values())) if form.codecs else []
        staying = [(container, each) for container in own for each in kept[container] if _is_loaded(each)]
        floors: dict[Vendor, int] = {}
        for container, found in staying:
            image, vendor = images[found], registry.index().vendor_of(found.target, found.kind)
            if image.codec != "none":
                choices.codecs[found] = image.codec
            if vendor is None or (software := vendor.software) is None or image.grouped:
                continue
            if vendor not in floors:
                # PTX that needs a newer driver does not stop the machine code beside it from loading.
                needs = [(each.kind, software.need(images[each]).at_least) for _, each in staying]
                machine = [need for kind, need in needs if registry.index().kinds[kind].role == "machine"]
                floors[vendor] = max(machine, default=min(need for _, need in needs))
            ceiling = _ceiling(vendor, software, found, gpus, driver)
            for codec in readable:
                need = software.need(structs.replace(image, codec=codec)).at_least
                is_free = need <= software.need(image).at_least
                if is_free or ceiling is None or need <= ceiling:
                    choices.codecs[found] = codec
                    if not is_free and need > floors[vendor]:
                        choices.raised[container] = f"{software.name} {software.spell(need)}"
                    break
    return choices


def warnings(choices: Mapping[Part, Choices], changed: Collection[Container]) -> Iterator[str]:
    libraries: dict[str, dict[str, None]] = {}
    for part, chosen in choices.items():
        for container, need in chosen.raised.items():
            if container in changed:
                libraries.setdefault(need, {})[part.library.location.path] = None
    for need, paths in libraries.items():
        yield f"compressing makes {listed(paths, 1)} need {need} or newer; give --driver to stay within an older one"


def _is_loaded(image: CodeObject) -> bool:
    """Other code goes to a linker or compiler, whose version is not known."""
    return kind_of(image).role in ("machine", "jit") and not entry_of(image).opaque


def _is_read_by_its_host(part: Part, form: ContainerFormat, limits: Limits) -> bool:
    if part.host is None or part.span is None or not form.registering_sections:
        return False
    sections = part.host.sections(part.span, limits.meter(part.span))
    return not any(section.name in form.registering_sections for section in sections)


def _described(found: CodeObject, container: Container, evidence: Evidence) -> Image:
    toolkit = evidence.toolkit(found, Unit(container.objects)) if kind_of(found).toolkit_from_start else None
    entry = entry_of(found)
    return Image(found.kind, found.target, found.version, toolkit, found.compression, entry.start is not None)


def _ceiling(
    vendor: Vendor, software: Software, image: CodeObject, gpus: Sequence[Gpu], driver: int | None
) -> int | None:
    """The newest driver that can be relied on. With no GPU named, the image's own stands in."""
    own = [gpu for gpu in gpus if gpu.vendor == vendor.name]
    if not own and image.target:
        own = [Gpu(image.target, vendor.name, vendor.home_gpu(image.target))]
    if any(map(software.doubt, own)):
        return 0
    levels = [driver if software.is_driver else None, *map(software.installed, own)]
    return min(filter(None, levels + [software.supporting(gpu.target)[1] for gpu in own]), default=None)
