"""What `prune` takes out."""

from collections import Counter
from collections.abc import Callable, Iterator

from gpubin.inventory.inventory import Inventory
from gpubin.inventory.parts import Container, Part
from gpubin.io.units import counted
from gpubin.loading.gpus import vendor_of
from gpubin.loading.reader import Reader
from gpubin.rewrite import compressing, sets
from gpubin.rewrite import keep as keeping
from gpubin.rewrite.build.container import ContainerJob, revise_all
from gpubin.rewrite.plan import Plan, Spool
from gpubin.vendors.history import Step


def plan_pruning(
    reader: Reader,
    wanted: keeping.Wanted,
    step: Step,
    is_linked_to: Callable[[Part], bool],
    *,
    strip: bool,
    compress: bool,
) -> Plan:
    inventory, spool = reader.inventory, Spool()
    plan = Plan(strip=strip, spool=spool)
    unused = sets.for_other_gpus(reader, wanted, is_linked_to)
    plan.removed = {part for part in unused if _can_be_written(part, inventory)}
    plan.dropped = {image for part in plan.removed for image in part.objects}

    editable = set(prunable(inventory))
    own = {
        part: [container for container in part.containers if container in editable]
        for part in inventory.parts()
        if part not in plan.removed
    }
    everything = [container for containers in own.values() for container in containers]
    records = dict(zip(everything, reader.describe(everything), strict=True))
    useful = {images: keeping.useful(images, wanted) for images in {record.images for record in records.values()}}
    kept = {one: keeping.kept(one, record.images, useful[record.images], wanted) for one, record in records.items()}

    jobs = []
    for part, containers in own.items():
        staying = {container: kept[container] for container in containers}
        codecs = (
            compressing.choose(part, staying, wanted.gpus, wanted.driver, records, inventory.limits)
            if compress and staying
            else {}
        )
        for container, images in staying.items():
            own_codecs = {image: codecs[image] for image in images if image in codecs}
            if strip or own_codecs or len(images) < len(container.objects):
                history = reader.history_after(step, container)
                job = ContainerJob(container=container, kept=images, strip=strip, codecs=own_codecs, history=history)
                jobs.append(job)

    unstripped = Counter[str]()
    for job, result in zip(jobs, revise_all(jobs, inventory, spool), strict=True):
        unstripped.update(result.unstripped)
        if result.pieces is not None:
            plan.containers[job.container] = result.pieces
            plan.dropped.update(image for image in job.container.objects if image not in job.kept)
            plan.altered.update(result.altered)
    plan.warnings += [f"device debug data stays in {counted(n, 'image')} {why}" for why, n in unstripped.items()]
    plan.warnings += dict.fromkeys(_caveats(plan, wanted))
    return plan


def prunable(inventory: Inventory) -> list[Container]:
    parts = (part for part in inventory.parts() if part.containers and _can_be_written(part, inventory))
    return [container for part in parts for container in part.containers if keeping.is_prunable(container)]


def _can_be_written(part: Part, inventory: Inventory) -> bool:
    """What lies in an archive that cannot be written is left alone, unless that archive is the input itself."""
    outer = part.parent
    if outer is None:
        return True
    is_input = outer.parent is None and outer.location.file in inventory.titles()
    return (is_input or bool(outer.archive and outer.archive.repack)) and _can_be_written(outer, inventory)


def _caveats(plan: Plan, wanted: keeping.Wanted) -> Iterator[str]:
    losing = {image.vendor for image in plan.dropped}
    for gpu in wanted.gpus:
        if gpu.vendor in losing and (caveat := vendor_of(gpu).pruning_caveat(gpu)):
            yield caveat
