"""What `prune` takes out."""

from collections import Counter
from collections.abc import Iterator

from gpubin.analysis.check.evidence import Evidence
from gpubin.analysis.check.gpus import vendor_of
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.parts import Container, Part
from gpubin.io.units import counted
from gpubin.rewrite import compressing, revising, sets
from gpubin.rewrite import keep as keeping
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.spool import Spool


def plan_pruning(
    inventory: Inventory, wanted: keeping.Wanted, evidence: Evidence, *, strip: bool, compress: bool, driver: int | None
) -> Plan:
    spool = Spool()
    plan = Plan(strip=strip, spool=spool)
    plan.removed = {
        part for part in sets.for_other_gpus(inventory, wanted, evidence) if _can_be_written(part, inventory)
    }
    plan.dropped = {image for part in plan.removed for image in part.objects}

    jobs, choices, editable = [], dict[Part, compressing.Choices](), set(prunable(inventory))
    for part in inventory.parts():
        own = [] if part in plan.removed else [each for each in part.containers if each in editable]
        kept = {container: keeping.kept(container, wanted, evidence) for container in own}
        if kept and compress:
            choices[part] = compressing.choose(part, kept, wanted.gpus, driver, evidence, inventory.limits)
        for container, staying in kept.items():
            codecs = choices[part].codecs if compress else {}
            job = revising.Job(container, staying, strip, {each: codecs[each] for each in staying if each in codecs})
            if strip or job.codecs or len(staying) < len(container.objects):
                jobs.append(job)

    unstripped = Counter[str]()
    for job, result in zip(jobs, revising.revise_all(jobs, inventory, spool), strict=True):
        unstripped.update(result.unstripped)
        if result.pieces is not None:
            plan.containers[job.container] = result.pieces
            plan.dropped.update(image for image in job.container.objects if image not in job.kept)
            plan.altered.update(result.altered)
    plan.warnings += compressing.warnings(choices, plan.containers.keys())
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
