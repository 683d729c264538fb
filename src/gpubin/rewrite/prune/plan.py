"""The containers that `prune` writes for the code that stays, and how it compresses them."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import structs

from gpubin import registry
from gpubin.analysis.pruning import Wanted, choose
from gpubin.inventory import payloads
from gpubin.inventory.objects import CodeObject, Container, Part, entry_of, kind_of
from gpubin.io.limits import Limits
from gpubin.io.units import counted
from gpubin.iterables import collected
from gpubin.loading.gpus import oldest_level, vendor_of
from gpubin.loading.records import ContainerRecord
from gpubin.model import Gpu
from gpubin.rewrite.build.container import ContainerJob, revise_all
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.request import Original
from gpubin.vendors.interface import ContainerFormat, Software, Vendor

_Kept = Mapping[Container, set[CodeObject]]


def plan_pruning(original: Original, wanted: Wanted) -> Plan:
    reader, inventory, run = original.reader, original.inventory, original.request.run
    plan, strip, step = Plan(strip=run.strip), run.strip, original.request.step
    plan.removed, kept = choose(reader, wanted, original.scope.is_linked_to)
    plan.dropped = {image for part in plan.removed for image in part.objects}
    own = collected((part, one) for part in inventory.parts() for one in part.containers if one in kept)
    records = dict(zip(kept, reader.describe(list(kept)), strict=True)) if run.compress else {}

    jobs = []
    for part, containers in own.items():
        staying = {container: kept[container] for container in containers}
        codecs = _codecs(part, staying, wanted, records, inventory.limits) if run.compress else {}
        for container, images in staying.items():
            own_codecs = {image: codecs[image] for image in images if image in codecs}
            if strip or own_codecs or len(images) < len(container.objects):
                history = reader.history_after(step, container)
                job = ContainerJob(container=container, kept=images, strip=strip, codecs=own_codecs, history=history)
                jobs.append(job)

    unstripped = Counter[str]()
    for job, result in zip(jobs, revise_all(jobs, inventory, plan.spool), strict=True):
        unstripped.update(result.unstripped)
        if result.pieces is not None:
            plan.containers[job.container] = result.pieces
            plan.dropped.update(image for image in job.container.objects if image not in job.kept)
            plan.altered.update(result.altered)
    if strip:
        others = (one for part in inventory.parts() for one in part.containers if one not in kept)
        alone = (image for one in others for image in one.objects if image not in plan.dropped and kind_of(image).debug)
        sizes = inventory.map(alone, payloads.debug_bytes)
        unstripped.update("that prune leaves alone, such as loose files" for _, size in sizes if size)
    plan.warnings += [f"device debug data stays in {counted(n, 'image')} {why}" for why, n in unstripped.items()]
    plan.warnings += dict.fromkeys(_caveats(plan, wanted))
    return plan


def _caveats(plan: Plan, wanted: Wanted) -> Iterator[str]:
    losing = {image.vendor for image in plan.dropped}
    for gpu in wanted.gpus:
        if gpu.vendor in losing and (caveat := vendor_of(gpu).pruning_caveat(gpu)):
            yield caveat


def _codecs(
    part: Part, kept: _Kept, wanted: Wanted, records: Mapping[Container, ContainerRecord], limits: Limits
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
            allowed = max(software.need(image).at_least, _ceiling(vendor, software, found, wanted))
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


def _ceiling(vendor: Vendor, software: Software, image: CodeObject, wanted: Wanted) -> int:
    """The newest driver that can be relied on. With no GPU named, the image's own stands in."""
    own = [gpu for gpu in wanted.gpus if gpu.vendor == vendor.name]
    if not own and image.target:
        own = [Gpu(image.target, vendor.name, vendor.home_gpu(image.target))]
    if any(map(software.doubt, own)):
        return 0
    return min((oldest_level(gpu, wanted.driver) for gpu in own), default=0)
