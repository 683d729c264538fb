"""The words in which verdicts are told to people, in a terminal and on the report's page alike."""

from collections.abc import Iterable

from gpubin.analysis.check.check import GpuVerdict
from gpubin.analysis.check.offer import words_and_command
from gpubin.analysis.check.result import Verdict
from gpubin.analysis.check.wording import IF_USED, cause_and_kernels
from gpubin.io.units import format_size

# Compiling this much takes long enough to pass for a hang.
_SLOW_JIT = 10_000_000

Story = list[list[Verdict]]
"""Libraries with the same trouble on the same GPUs: for each library, its row on each of those."""


def headline(whole: GpuVerdict, rows: list[Verdict]) -> str:
    title = whole.gpu if whole.gpu == whole.gpu_target else f"{whole.gpu} ({whole.gpu_target})"
    clauses: list[str] = [whole.verdict]
    if whole.verdict in ("native", "jit"):
        if whole.min_driver and whole.max_driver:
            same = whole.min_driver == whole.max_driver
            clauses.append(f"needs driver {whole.min_driver}" + (", its last" if same else f" to {whole.max_driver}"))
        elif whole.min_driver:
            clauses.append(f"needs driver {whole.min_driver} or newer")
        if releases := [row.min_runtime for row in rows if row.min_runtime]:
            clauses.append(f"needs ROCm {max(releases, key=lambda text: tuple(map(int, text.split('.'))))} or newer")
        if compiled := sum(row.jit_bytes or 0 for row in rows):
            certain = all(IF_USED not in row.reason for row in rows)
            clauses.append(f"{'compiles' if certain else 'may compile'} up to {format_size(compiled)} at first use")
    elif len(rows) > 1:
        failing = sum(row.verdict in ("none", "partial") for row in rows)
        unknown = sum(row.verdict == "unknown" for row in rows)
        clauses += [f"{failing} of {len(rows)} libraries will not load"] * bool(failing)
        clauses += [f"{unknown} of {len(rows)} libraries cannot be judged"] * bool(unknown)
    return f"{title}: {', '.join(clauses)}" + (f" ({whole.remark})" if whole.remark else "")


def is_worth_telling(row: Verdict) -> bool:
    return row.verdict not in ("native", "jit") or _is_slow(row)


def _is_slow(row: Verdict) -> bool:
    return row.verdict == "jit" and (row.jit_bytes or 0) >= _SLOW_JIT and IF_USED not in row.reason


def stories_of(rows: Iterable[Verdict]) -> list[Story]:
    """Failures first, then doubts, then slow starts."""
    by_library: dict[tuple[object, ...], list[Verdict]] = {}
    for row in rows:
        rank = {"unknown": 1, "jit": 2}.get(row.verdict, 0)
        # A row with no code of its own is about something else, such as a compiler or a damaged file.
        cause = (row.error, row.reason if rank == 1 or not row.has else None)
        by_library.setdefault((rank, cause, row.file, row.member), []).append(row)
    stories: dict[tuple[object, ...], Story] = {}
    for (*trouble, _, _), own in by_library.items():
        stories.setdefault((*trouble, *(row.gpu for row in own)), []).append(own)
    return sorted(stories.values(), key=lambda story: min(map(stake, story)))


def stake(rows: list[Verdict]) -> tuple[int, int]:
    return ("none", "partial", "unknown", "jit").index(rows[0].verdict), -(rows[0].gpu_bytes or 0)


def details(rows: list[Verdict]) -> dict[str, list[str | None]]:
    whys, kernels = [], []
    for row in rows:
        why, affects = cause_and_kernels(row)
        if _is_slow(row):
            why += ", which can take minutes and look like a hang"
        whys.append(why)
        kernels.append(affects)
    return {
        "why": list(whys),
        "has": [" ".join(rows[0].has)],
        "affects": list(kernels[:1]),
        "error": [row.error and f'"{row.error}"' for row in rows],
        "to run": [words_and_command(row)[0] for row in rows],
        "to fix": [row.fix for row in rows],
    }
