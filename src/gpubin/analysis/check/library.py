"""One library on one GPU: from the outcome of each container to a verdict."""

from collections.abc import Sequence

from msgspec import structs

from gpubin.analysis.check import offer as precompiling
from gpubin.analysis.check import wording as explaining
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.policy.strings import Strings
from gpubin.analysis.check.policy.variants import Variants
from gpubin.analysis.check.result import BEST_FIRST, Verdict, overall, settings
from gpubin.inventory.select import targets_of
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Library, Unit
from gpubin.loading.samples import Evidence
from gpubin.loading.select import Outcome, is_jit, load, pruned_away
from gpubin.model import Gpu
from gpubin.packages.marker import Gap

_WORST_LAST = (*BEST_FIRST, "unknown")


class Judge:
    """Judges the containers that one library has for one vendor, on any of that vendor's GPUs."""

    def __init__(
        self,
        library: Library,
        units: Sequence[Unit],
        evidence: Evidence,
        waivers: Waivers,
        *,
        strict: bool,
        explain: bool = True,
    ) -> None:
        self.library = library
        self.all_units = units
        self._announced = [unit for unit in units if not unit.searched]
        # The library chooses from code found by search, so that counts only if it is all there is.
        self.units = self._announced or [unit for unit in units if not unit.is_string] or units
        self._strings = Strings(units, evidence)
        self._searched = targets_of(image for unit in units if unit.searched for image in unit.objects)
        self._unjudged = targets_of(image for u in units if u.searched and not u.is_string for image in u.objects)
        self._gpu_bytes = sum(image.stored_bytes for unit in units for image in unit.objects)
        self._evidence = evidence
        self._waivers = waivers
        self._strict = strict
        self._explain = explain
        self._variants: Variants | None = None

    def verdict(self, gpu: Gpu, package: str | None, gap: Gap | None = None) -> Verdict | None:
        """None if everything in the library was waived. A `gap` stands in for the history that old prunings lack."""
        judged = {setting.target: self._with_setting(setting, package, gap) for setting in settings(gpu, self.units)}
        rows = {target: row for target, row in judged.items() if row is not None}
        if not rows:
            return None
        row = max(rows.values(), key=lambda row: _WORST_LAST.index(row.verdict))
        if len({row.verdict for row in rows.values()}) > 1:
            cases = ", ".join(f"{row.verdict} on {target}" for target, row in rows.items())
            best = min(rows, key=lambda target: _WORST_LAST.index(rows[target].verdict))
            reason = f"depends on the GPU's settings: {cases}; name them, as in {best}, for a verdict"
            row = structs.replace(row, verdict="unknown", reason=reason)

        remark = ""
        if not self._announced:
            remark = explaining.RESTS_ON_SEARCH
        elif self._unjudged:
            remark = f"; code found by search ({' '.join(self._unjudged)}) was not judged"
        elif self._searched:
            remark = f"; code found by search ({' '.join(self._searched)}){explaining.DRIVER_ONLY}"
        uses = tuple(dict.fromkeys(target for row in rows.values() for target in row.uses))
        return structs.replace(
            row, gpu_target=gpu.target, uses=uses, searched=self._searched, reason=row.reason + remark
        )

    def _with_setting(self, gpu: Gpu, package: str | None, gap: Gap | None) -> Verdict | None:
        outcomes = {unit: load(unit, gpu, self._evidence) for unit in self.units if not unit.is_string}
        set_aside = 0 if self._strict or gap == "lost" else self._set_aside(outcomes, gpu, gap)
        needs = self._strings.add_to(outcomes, gpu)
        for unit in self._waivers.covered_units([unit for unit in outcomes if outcomes[unit].result != "native"]):
            del outcomes[unit]
        if any(outcome.result in ("native", "jit") for outcome in outcomes.values()):
            # Before a container fails a library that otherwise loads, make sure that there is something in it.
            for unit in self._evidence.empty_before_the_first_full(
                [u for u in outcomes if outcomes[u].result == "none"]
            ):
                del outcomes[unit]
        if not outcomes:
            return None

        loaded = [
            outcome.image for outcome in outcomes.values() if outcome.image and outcome.result in ("native", "jit")
        ]
        compiled = [image.decoded_bytes for image in loaded if is_jit(image)]
        needs += [outcome.need for outcome in outcomes.values() if outcome.need]
        software = vendor_of(gpu).software
        floor = max(need.at_least for need in needs) if needs and all(need.exact for need in needs) else None
        row = Verdict(
            file=self.library.location.file,
            member=self.library.location.member,
            gpu=gpu.name,
            gpu_target=gpu.target,
            verdict=overall(outcome.result for outcome in outcomes.values()),
            reason="",
            uses=targets_of(loaded),
            min_driver=(floor or None) if software and software.is_driver else None,
            min_runtime=software.spell(floor) if floor and software and not software.is_driver else None,
            has=targets_of(image for unit in outcomes for image in unit.objects if image.vendor == gpu.vendor),
            variants=set_aside,
            jit_bytes=None if None in compiled else sum(filter(None, compiled)),
            package=package,
            gpu_bytes=self._gpu_bytes,
        )
        if not self._explain:
            return row
        row = explaining.explained(row, outcomes, gpu, self._evidence)
        return precompiling.with_offer(row, outcomes, self.library, gpu, self._evidence)

    def _set_aside(self, outcomes: dict[Unit, Outcome], gpu: Gpu, gap: Gap | None) -> int:
        """Takes the containers that are meant for other GPUs out of `outcomes`, and says how many they were."""
        failing = {unit: outcome for unit, outcome in outcomes.items() if outcome.result == "none"}
        # An image that the driver refuses still shows that the library is meant for this GPU.
        if not failing or all(each.result == "none" and each.image is None for each in outcomes.values()):
            return 0
        self._variants = self._variants or Variants(self.units, vendor_of(gpu), self._evidence.shows_need)
        unfit = [unit for unit in failing if failing[unit].image is None and not pruned_away(unit, gpu, self._evidence)]
        variants = set(unfit) if gap == "variants" else self._variants.among(unfit, gpu.target)
        for unit in variants:
            del outcomes[unit]

        # The driver refuses these. Whether that matters depends on whether the library uses them on this GPU.
        refused = [unit for unit, outcome in failing.items() if outcome.image and is_jit(outcome.image)]
        if any(outcome.result == "native" for outcome in outcomes.values()):
            for unit in self._variants.possibly_unused(refused):
                doubt = "the library chooses code at run time, and may or may not use this on this GPU"
                outcomes[unit] = failing[unit]._replace(result="unknown", why=(*failing[unit].why, doubt))
        return len(variants)
