"""The lines that close an answer, in a terminal and on the report's page alike."""

import posixpath
from collections.abc import Iterable, Iterator

from gpubin.analysis.check.result import Check, Verdict, beyond_rows, explanations, other_builds
from gpubin.analysis.check.stories import Story
from gpubin.io.units import counted, listed
from gpubin.iterables import collected, grouped


def about_packages(result: Check, *, everything: bool) -> list[str]:
    """What the answer rests on, and what it leaves out."""
    found = [f"Not counted: {'; '.join(builds)}."] if (builds := other_builds(result)) and not everything else []
    outside = dict.fromkeys(path for one in result.packages for path in one.outside)
    for folder, paths in grouped(outside, posixpath.dirname).items():
        found.append(
            f"From outside, in {folder}: {listed(map(posixpath.basename, paths), len(paths) if everything else 4)}."
        )
    return found


def about_libraries(result: Check, stories: list[Story], *, everything: bool) -> Iterator[str]:
    """About the libraries that these stories leave out."""

    def libraries(rows: Iterable[Verdict]) -> set[tuple[str, str | None]]:
        return {(row.file, row.member) for row in rows}

    def with_search(fate: str) -> set[tuple[str, str | None]]:
        return libraries(told.row for told in explanations(result) if told.row.decides and told.search == fate)

    deciding = [row for row in result.rows if row.decides]
    blamed = {(finding.file, None) for finding in beyond_rows(result) if not finding.environment}
    if fine := libraries(deciding) - libraries(own[0].row for story in stories for own in story) - blamed:
        other = "other " if stories else ""
        yield f"{counted(len(fine), f'{other}library is', f'{other}libraries are')} fine."
    set_aside = {whole.gpu: sum(row.variants for row in deciding if row.gpu == whole.gpu) for whole in result.gpus}
    if everything and (counts := [f"{count:,} on {gpu}" for gpu, count in set_aside.items() if count]):
        yield f"Containers set aside as run-time variants for other GPUs: {', '.join(counts)}. --strict counts them."
    if count := len(with_search("decides")):
        yield f"For {counted(count, 'library')} the verdict rests on code found by search."
    off = [(told.row, told.unavailable) for told in explanations(result) if told.unavailable]
    extras, lacking = [row for row, _ in off if not row.decides], collected((row.gpu, name) for row, name in off)
    for names, gpus in grouped(lacking, lambda gpu: listed(lacking[gpu], 4)).items():
        yield f"Unavailable on {', '.join(gpus)}, where the rest does without: {names}."
    skipped, unused = (
        list(result.not_judged),
        libraries(row for row in result.rows if row.set_aside in ("unused", "optional")) - libraries(extras),
    )
    skipped += [f"{counted(len(unused), 'library')} that no package needs"] * bool(unused)
    if passed_over := libraries(result.rows) - libraries(deciding) - libraries(extras) - unused:
        skipped.insert(0, counted(len(passed_over), "alternative build or cache", "alternative builds or caches"))
    if searched := with_search("unjudged"):
        skipped.append(f"code found by search in {counted(len(searched), 'library')}")
    if skipped and everything:
        yield f"Not counted: {'; '.join(skipped)}."
