"""A builder's own list of architectures, checked to the letter against every container."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpubin import registry
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.wording import affected
from gpubin.errors import UsageError
from gpubin.inventory.select import Patterns, target_matcher
from gpubin.loading.groups import Library, Unit
from gpubin.loading.samples import Evidence
from gpubin.vendors.interface import Vendor


class Unmet(Struct, frozen=True):
    """A library that lacks some of the expected targets."""

    file: str
    member: str | None
    missing: tuple[str, ...]
    reason: str
    kernels: tuple[str, ...] = ()


def parse_expected(written: Patterns) -> dict[Vendor, list[str]]:
    """The targets that a list such as `8.0;9.0+PTX` or `80-real;90` asks a compiler for."""
    text = written if isinstance(written, str) else ";".join(written or ())
    expected: dict[Vendor, list[str]] = {}
    for word in re.findall(r"[^\s;,\"']+", text):
        answers = {vendor: targets for vendor in registry.VENDORS if (targets := vendor.built_targets(word.lower()))}
        if not answers:
            raise UsageError(
                f"{word!r} is not an architecture; write the list like '8.0;9.0+PTX', '80-real;90' or gfx942"
            )
        for vendor, targets in answers.items():
            expected[vendor] = list(dict.fromkeys([*expected.get(vendor, ()), *targets]))
    if not expected:
        raise UsageError("the list of expected architectures is empty")
    return expected


def unmet(
    library: Library, units: Sequence[Unit], targets: list[str], evidence: Evidence, waivers: Waivers
) -> Iterable[Unmet]:
    matchers = {target: target_matcher(target) for target in targets}
    lacking: dict[Unit, list[str]] = {}
    for unit in units:
        present = {image.target for image in unit.objects}
        if missing := [target for target, matches in matchers.items() if not any(map(matches, present))]:
            lacking[unit] = missing
    with_kernels = [unit for unit in lacking if evidence.has_kernels(unit)]
    waived = waivers.covered_units(with_kernels)
    if culprits := [unit for unit in with_kernels if unit not in waived]:
        missing = [target for target in targets if any(target in lacking[unit] for unit in culprits)]
        kernels, affects = affected(culprits, evidence)
        reason = f"{len(culprits):,} of {len(units):,} containers lack {' '.join(missing)}{affects}"
        yield Unmet(library.location.file, library.location.member, tuple(missing), reason, kernels)
