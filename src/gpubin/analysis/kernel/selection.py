"""Which code objects `kernels`, `show` and `diff --asm` look into."""

from collections.abc import Iterator

from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.select import Patterns, selector


def runs_as(gpu: Patterns) -> str | None:
    """An L4 that runs code for sm_80 does not have the registers and slots of an A100. None for several GPUs."""
    if gpu is None:
        return None
    from gpubin.loading.gpus import resolve, vendor_of

    targets = {vendor_of(one).own_target(one.target) for one in resolve(gpu)}
    return targets.pop() if len(targets) == 1 else None


def selected(
    inventory: Inventory,
    *,
    target: Patterns = None,
    kind: Patterns = None,
    gpu: Patterns = None,
    relocatable: bool = False,
) -> Iterator[CodeObject]:
    """In file order. `relocatable` adds the copies from before a device link, which `gpu` leaves out again."""
    matches = selector(target, kind)
    if gpu is None:
        return inventory.with_kernels_once(matches, relocatable=relocatable)
    # Importing the load rules would slow the start of every other run.
    from gpubin.analysis.check.policy.alternatives import never_chosen
    from gpubin.loading.chosen import loaded_by
    from gpubin.loading.gpus import resolve
    from gpubin.loading.reader import Reader

    gpus, reader = resolve(gpu), Reader(inventory)
    records = reader.read()
    unused = never_chosen(records)
    loaded = loaded_by(reader, [library for library in records.libraries if library not in unused], gpus)
    return (found for found in inventory.objects() if found in loaded and matches(found))
