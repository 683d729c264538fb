"""The words in which verdicts are told to people, in a terminal and on the report's page alike."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpubin.analysis.check.result import (
    Check,
    Explanation,
    GpuVerdict,
    PackageVerdict,
    RootCause,
    are_installed,
    explanations,
)
from gpubin.io.units import counted, format_size, listed
from gpubin.iterables import grouped
from gpubin.loading.select import RANKS, loads

# Compiling this much takes long enough to pass for a hang.
_SLOW_JIT = 10_000_000

Story = list[list[Explanation]]
"""Libraries with the same trouble on the same GPUs: for each library, its row on each of those."""


def with_driver(whole: GpuVerdict, every: Sequence[GpuVerdict]) -> str:
    """What tells it from the others for the same GPU."""
    return f" with driver {whole.driver}" * any(one.gpu == whole.gpu and one.driver != whole.driver for one in every)


def gpu_title(whole: GpuVerdict, every: Sequence[GpuVerdict]) -> str:
    return whole.gpu + f" ({whole.gpu_target})" * (whole.gpu != whole.gpu_target) + with_driver(whole, every)


def deciding_on(whole: GpuVerdict, result: Check) -> list[Explanation]:
    """There are none for a driver that fares no worse than another."""
    own = (told for told in explanations(result) if told.row.decides and told.driver == whole.driver)
    return [told for told in own if (told.row.gpu, told.row.gpu_target) == (whole.gpu, whole.gpu_target)]


def headline(
    whole: GpuVerdict,
    deciding: Sequence[Explanation],
    packages: Sequence[PackageVerdict] = (),
    every: Sequence[GpuVerdict] = (),
) -> str:
    title = gpu_title(whole, every)
    own = [package for package in packages if package.gpu == whole.gpu]
    counts = Counter[str](package.status for package in own) if are_installed(own) else Counter[str]()
    outcomes = (("fails", "will not work"), ("unknown", "may not work"))
    subject = "{} of " + counted(len(own), "GPU package") if own[1:] else "the GPU package"
    clauses = [f"{subject.format(counts[status])} {words}" for status, words in outcomes if counts[status]]
    # Under --require native, a package fails although it loads.
    verdict = (
        ", ".join([whole.verdict, *clauses]) if clauses and not loads(whole.verdict) else with_needs(whole, deciding)
    )
    return f"{title}: {verdict}" + (f" ({whole.remark})" if whole.remark else "")


def package_remark(verdicts: Sequence[PackageVerdict]) -> str:
    """About one package that works, on these GPUs."""
    working = [verdict for verdict in verdicts if verdict.status == "works"]
    clauses = [f"import {verdict.import_first} first" for verdict in working if verdict.import_first][:1]
    clauses += [verdict.condition for verdict in working if verdict.condition][:1]
    lacking = [name for verdict in working for name in verdict.unavailable]
    return "; ".join([*clauses, *[f"without {listed(lacking, 4)}"] * bool(lacking)])


def cause_title(finding: RootCause, gpu_count: int, unowned: str = "Outside any package") -> str:
    names = listed((package.partition(" ")[0] for package in finding.packages), 5)
    of_machine = "This machine cannot use its GPU" if finding.gpus else "This machine has no GPU that works"
    names = names or (unowned if finding.file else of_machine)
    return names + (f", on {listed(finding.gpus, 6)}" if 0 < len(finding.gpus) < gpu_count else "")


def cause_details(finding: RootCause) -> dict[str, str]:
    error = finding.error and f'"{finding.error}"'
    found = {"why": finding.reason, "you see": error, "to mend": finding.advice, "run": finding.command}
    found["to find"] = finding.find
    return {label: text for label, text in found.items() if text}


def with_needs(whole: GpuVerdict, deciding: Sequence[Explanation]) -> str:
    clauses: list[str] = [whole.verdict]
    rows = [told.row for told in deciding]
    if loads(whole.verdict):
        if whole.min_driver and whole.max_driver:
            same = whole.min_driver == whole.max_driver
            clauses.append(f"needs driver {whole.min_driver}" + (", its last" if same else f" to {whole.max_driver}"))
        elif whole.min_driver:
            clauses.append(f"needs driver {whole.min_driver} or newer")
        if releases := [row.min_runtime for row in rows if row.min_runtime]:
            clauses.append(f"needs ROCm {max(releases, key=lambda text: tuple(map(int, text.split('.'))))} or newer")
        if compiled := sum(row.jit_bytes or 0 for row in rows):
            verb = "may compile" if any(told.is_conditional for told in deciding) else "compiles"
            clauses.append(f"{verb} up to {format_size(compiled)} at first use")
        clauses += dict.fromkeys(told.condition for told in deciding if told.condition)
    elif len(rows) > 1:
        failing = sum(row.verdict in ("none", "partial") for row in rows)
        unknown = sum(row.verdict == "unknown" for row in rows)
        clauses += [f"{failing} of {len(rows)} libraries will not load"] * bool(failing)
        clauses += [f"{unknown} of {len(rows)} libraries cannot be judged"] * bool(unknown)
    return ", ".join(clauses)


def is_worth_telling(told: Explanation) -> bool:
    return not loads(told.row.verdict) or _is_slow(told)


def _is_slow(told: Explanation) -> bool:
    return told.row.verdict == "jit" and (told.row.jit_bytes or 0) >= _SLOW_JIT and not told.is_conditional


def stories_of(explanations: Iterable[Explanation]) -> list[Story]:
    """Failures first, then doubts, then slow starts."""

    def trouble(told: Explanation) -> tuple[object, ...]:
        row = told.row
        # A row with no code of its own is about something else, such as a compiler or a damaged file.
        reason = row.reason if row.verdict == "unknown" or not row.has else None
        return "none" if row.verdict == "partial" else row.verdict, row.error, reason

    by_library = grouped(explanations, lambda told: (trouble(told), told.row.file, told.row.member))
    stories = grouped(by_library.values(), lambda own: (trouble(own[0]), *(told.row.gpu for told in own)))
    return sorted(stories.values(), key=lambda story: min(map(stake, story)))


def stake(own: list[Explanation]) -> tuple[int, ...]:
    """A library that every program needs and that loads in part matters more than a narrow one that does not load."""
    rank = RANKS[own[0].row.verdict]
    return max(rank, RANKS["partial"]), own[0].is_narrow, rank, -(own[0].row.gpu_bytes or 0)


def details(own: list[Explanation]) -> dict[str, list[str | None]]:
    return {
        "why": [told.why + ", which can take minutes and look like a hang" * _is_slow(told) for told in own],
        "has": [" ".join(own[0].row.has)],
        "affects": [own[0].affects],
        "error": [told.row.error and f'"{told.row.error}"' for told in own],
        "to run": [told.way_out for told in own],
        "to fix": [told.row.fix for told in own],
    }
