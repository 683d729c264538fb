"""Modules that a library keeps as strings, and hands to the driver itself.

Nothing shows when it does so. Modules with the same kernels are taken for builds of one source, of which one is enough.
"""

import re
from collections.abc import Sequence
from functools import cached_property

from gpubin.inventory.names import is_boilerplate
from gpubin.loading.groups import Unit
from gpubin.loading.samples import Evidence
from gpubin.loading.select import Outcome, fits, load
from gpubin.model import Gpu
from gpubin.vendors.interface import DriverNeed

_LOADS = ("native", "jit")
_DOUBT = "the library has modules for several targets, and may or may not use this one on this GPU"
# Builds of one kernel are often told apart by a number at the end, as in `scale_sm90`.
_BUILD_SUFFIX = re.compile(r"_[a-z]{0,7}_?\d+[a-z]?$")


class Strings:
    def __init__(self, units: Sequence[Unit], evidence: Evidence) -> None:
        self._units = [unit for unit in units if unit.is_string]
        self._evidence = evidence

    def _kernels_of(self, units: list[Unit]) -> dict[Unit, frozenset[str]]:
        found = self._evidence.all_kernels(units)
        return {unit: frozenset(_BUILD_SUFFIX.sub("", name) for name in names) for unit, names in found.items()}

    @cached_property
    def _kernels(self) -> dict[Unit, frozenset[str]]:
        return self._kernels_of(self._units)

    def add_to(self, outcomes: dict[Unit, Outcome], gpu: Gpu) -> list[DriverNeed]:
        """Adds the modules that bear on the verdict to those of the other code. Returns what the rest need."""
        if not self._units:
            return []
        own = {unit: load(unit, gpu, self._evidence) for unit in self._units}
        programs = {unit: each for unit, each in own.items() if not all(map(is_boilerplate, self._kernels[unit]))}
        if programs and not any(each.result in _LOADS for each in programs.values()):
            # The rest are a device runtime that is linked to these, and nothing runs if only that loads.
            own = programs
        served = self._least_demanding({unit: each for unit, each in own.items() if each.result in _LOADS}, gpu)
        refused = self._refused(own, served, outcomes)
        if served:
            # They are the fallback of bare objects for one architecture each.
            for unit in [unit for unit in outcomes if unit.searched and (unit.pooled or len(unit.objects) == 1)]:
                if outcomes[unit].result == "none":
                    del outcomes[unit]
        outcomes |= refused if outcomes else (served | refused or own)
        return [outcome.need for outcome in served.values() if outcome.need]

    def _least_demanding(self, loading: dict[Unit, Outcome], gpu: Gpu) -> dict[Unit, Outcome]:
        """One build of each source."""

        def demand(unit: Unit) -> tuple[int, int]:
            need = loading[unit].need
            return need.at_least if need else 0, fits(unit, gpu, self._evidence)[0][1].distance

        chosen: dict[object, Unit] = {}
        for unit in sorted(loading, key=demand):
            chosen.setdefault(self._kernels[unit] or unit, unit)
        return {unit: loading[unit] for unit in chosen.values()}

    def _refused(
        self, own: dict[Unit, Outcome], served: dict[Unit, Outcome], others: dict[Unit, Outcome]
    ) -> dict[Unit, Outcome]:
        """Those that fit the GPU and not the driver, unless code that loads has their kernels."""
        refused = {unit: each for unit, each in own.items() if each.image and each.result not in _LOADS}
        if not refused:
            return {}
        loading = self._kernels_of([unit for unit in others if others[unit].result in _LOADS])
        available = frozenset[str]().union(*loading.values(), *(self._kernels[unit] for unit in served))
        targets = {unit.objects[0].target for unit in served}
        found = {}
        for unit, outcome in refused.items():
            if self._kernels[unit] and self._kernels[unit] <= available:
                continue
            may_choose = targets and unit.objects[0].target not in targets
            found[unit] = outcome._replace(result="unknown", why=(*outcome.why, _DOUBT)) if may_choose else outcome
        return found
