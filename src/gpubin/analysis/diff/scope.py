"""The part of two builds that is compared: the code that loads, for the targets and GPUs that were asked for."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain

from msgspec import structs

from gpubin import registry
from gpubin.analysis.diff.pairing import pair_kernels
from gpubin.analysis.snapshot.file import COPY_FIELD, KernelLine, Record, Snapshot, StoredLibrary, holding_of
from gpubin.errors import UsageError
from gpubin.inventory.names import stable_name
from gpubin.inventory.payloads import occupancy_of
from gpubin.inventory.select import Patterns, split_list, target_matcher, target_order
from gpubin.loading.gpus import distinct_gpus, vendor_of
from gpubin.loading.holdings import Copies, code_for, link_inputs, links_again, preferred
from gpubin.model import Gpu, Kernel

Library = StoredLibrary[Record]
KernelPair = tuple[str, Record | None, Record | None]


class DiffScope:
    """Both sides must have the same fields."""

    def __init__(self, old: Snapshot, new: Snapshot, target: Patterns, gpus: Sequence[Gpu]) -> None:
        self._fields, self._has_containers = new.fields, min(old.version, new.version) >= 3
        self._named = list(gpus)
        self._is_everything = not (self._named or split_list(target))
        self._matches = target_matcher(target) if split_list(target) else lambda _: True
        built = {one for side in (old, new) for library in side.libraries for one in library.targets}
        self._targets = {one for one in built if self._matches(one) and (not gpus or _serves(one, gpus))}
        self.gpus = self._named or [
            one
            for one in distinct_gpus(registry.VENDORS)
            if self._is_everything or any(_serves(own, [one]) for own in self._targets)
        ]
        # With nothing to compare, a misspelt target would pass every rule.
        if not (self._is_everything or self._targets or old.problems or new.problems):
            wanted = " on ".join(filter(None, map(", ".join, (split_list(target), [one.name for one in gpus]))))
            there = " ".join(sorted(built, key=target_order)) or "none"
            raise UsageError(f"neither side has code for {wanted}; their targets are: {there}")

    def targets_of(self, library: Library) -> list[str]:
        return [target for target in library.targets if target in self._targets]

    def covers(self, *sides: Library) -> bool:
        used = (side for side in sides if not (self._named and side.is_unused))
        return self._is_everything or any(map(self.targets_of, used))

    def kernel_count(self, library: Library, target: str) -> int:
        """Copies count if the target has nothing else, as with the PTX from which a driver links again."""
        records = [record for line in library.kernels for record in line.records if record[0] == target]
        return sum(not self._is_copy(record) for record in records) or len(records)

    def pairs(self, old: Library, new: Library) -> Iterator[KernelPair]:
        if not self._named:
            one, other = self._without_copies(old, new)
            return pair_kernels(one, other, self._fields)
        # GPUs that load the same code on both sides share its row.
        found = Counter[KernelPair]()
        for gpu in self._named if old.targets and new.targets else ():
            for setting in vendor_of(gpu).settings(gpu.target, [*old.targets, *new.targets]):
                one, other = (self._loaded(side, structs.replace(gpu, target=setting)) for side in (old, new))
                # A kernel that a side has and does not load is neither new nor gone. The GPU's row tells of it.
                idle = {stable_name(line.name) for line in one.kernels + other.kernels if not line.records}
                pairs = pair_kernels(one, other, self._fields, across_targets=True)
                found |= Counter(pair for pair in pairs if None not in pair or stable_name(pair[0]) not in idle)
        return found.elements()

    def _is_copy(self, record: Record) -> bool:
        return self._fields[-1] == COPY_FIELD and bool(record[-1])

    def _without_copies(self, *sides: Library) -> Iterator[Library]:
        """Where the targets leave only copies on both sides, they are what was asked for."""
        records = [[one for line in side.kernels for one in line.records if self._matches(one[0])] for side in sides]
        has_loaded = not all(map(self._is_copy, chain(*records)))

        def is_wanted(record: Record) -> bool:
            return self._matches(record[0]) and not (has_loaded and self._is_copy(record))

        for side, own in zip(sides, records, strict=True):
            copied = {record[0] for record in own if has_loaded and self._is_copy(record)}
            only_copied = copied - {record[0] for record in own if copied and not self._is_copy(record)}
            library = structs.replace(side, targets=tuple(set(self.targets_of(side)) - only_copied))
            is_whole = self._is_everything and not copied
            yield library if is_whole else _keeping(library, lambda line: list(filter(is_wanted, line.records)))

    def _loaded(self, library: Library, gpu: Gpu) -> Library:
        holding, vendor = holding_of(library), vendor_of(gpu)
        is_relinked = links_again(link_inputs(holding, has_containers=self._has_containers), vendor, gpu.target)

        @cache
        def chosen(copies: Copies) -> set[str]:
            shapes = [shape for shape, _ in copies] if self._has_containers else [sum((one for one, _ in copies), ())]
            firsts = (own[0] for shape in shapes if (own := preferred(shape, vendor, gpu.target)))
            return {code.target for code, found in firsts if found.fit.runs}

        def loaded(line: KernelLine[Record]) -> list[Record]:
            linked, waiting = (held.get(stable_name(line.name), ()) for held in (holding.kernels, holding.unlinked))
            # A kernel that has had no link yet is taken as it will load once it has.
            takes_copies = bool(linked) and not chosen(linked) and is_relinked
            targets = chosen(waiting if takes_copies or not linked else linked)
            own = (one for one in line.records if one[0] in targets and (takes_copies or not self._is_copy(one)))
            return [self._on(gpu, record) for record in own if self._matches(record[0])]

        return _keeping(library, loaded)

    def _on(self, gpu: Gpu, record: Record) -> Record:
        """With its occupancy on this GPU. What is stored is that on the GPU which its target names."""
        vendor, values = vendor_of(gpu), dict(zip(self._fields, record[1:], strict=True))
        if "occupancy" not in values or vendor.home_gpu(record[0]) == gpu.target:
            return record
        kernel = Kernel("", True, **{name: value for name, value in values.items() if name != COPY_FIELD})
        fit = occupancy_of(kernel, vendor.own_target(gpu.target))
        return record[0], *(values | {"occupancy": fit and fit.fraction}).values()


def _keeping(library: Library, kept: Callable[[KernelLine[Record]], list[Record]]) -> Library:
    return structs.replace(library, kernels=tuple(line._replace(records=tuple(kept(line))) for line in library.kernels))


def _serves(target: str, gpus: Sequence[Gpu]) -> bool:
    shape = tuple(filter(None, [code_for(target)]))
    return any(one.fit.runs is not False for gpu in gpus for _, one in preferred(shape, vendor_of(gpu), gpu.target))
