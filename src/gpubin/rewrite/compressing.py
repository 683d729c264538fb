"""Which codec each image may be compressed with, so that whatever read it before still does."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from gpubin import registry
from gpubin.inventory.objects import CodeObject, entry_of, kind_of
from gpubin.inventory.parts import Container, Part
from gpubin.io.limits import Limits
from gpubin.loading.gpus import oldest_level
from gpubin.loading.records import ContainerRecord
from gpubin.model import Gpu
from gpubin.vendors.interface import ContainerFormat, Software, Vendor


def choose(
    part: Part,
    kept: Mapping[Container, set[CodeObject]],
    gpus: Sequence[Gpu],
    driver: int | None,
    records: Mapping[Container, ContainerRecord],
    limits: Limits,
) -> dict[CodeObject, str]:
    codecs: dict[CodeObject, str] = {}
    for form in {container.format for container in kept}:
        if form is None or _is_read_by_its_host(part, form, limits):
            continue
        own = [container for container in kept if container.format is form and not container.relocatable]
        images = {found: image for one in own for found, image in zip(one.objects, records[one].images, strict=True)}
        readable = form.codecs(list(images.values())) if form.codecs else []
        staying = [each for container in own for each in kept[container] if _is_loaded(each)]
        for found in staying:
            image, vendor = images[found], registry.index().vendor_of(found.target, found.kind)
            if image.codec != "none":
                codecs[found] = image.codec
            if vendor is None or (software := vendor.software) is None or image.grouped:
                continue
            allowed = max(software.need(image).at_least, _ceiling(vendor, software, found, gpus, driver))
            for codec in readable:
                if software.need(structs.replace(image, codec=codec)).at_least <= allowed:
                    codecs[found] = codec
                    break
    return codecs


def _is_loaded(image: CodeObject) -> bool:
    """Other code goes to a linker or compiler, whose version is not known."""
    return kind_of(image).role in ("machine", "jit") and not entry_of(image).opaque


def _is_read_by_its_host(part: Part, form: ContainerFormat, limits: Limits) -> bool:
    if part.host is None or part.span is None or not form.registering_sections:
        return False
    sections = part.host.sections(part.span, limits.meter(part.span))
    return not any(section.name in form.registering_sections for section in sections)


def _ceiling(vendor: Vendor, software: Software, image: CodeObject, gpus: Sequence[Gpu], driver: int | None) -> int:
    """The newest driver that can be relied on. With no GPU named, the image's own stands in."""
    own = [gpu for gpu in gpus if gpu.vendor == vendor.name]
    if not own and image.target:
        own = [Gpu(image.target, vendor.name, vendor.home_gpu(image.target))]
    if any(map(software.doubt, own)):
        return 0
    return min((oldest_level(gpu, driver) for gpu in own), default=0)
