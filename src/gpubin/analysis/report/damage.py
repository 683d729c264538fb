"""Saying in plain words that a file is cut short, where a reader knew only that a range does not fit."""

import re
from collections.abc import Iterable, Sequence

from msgspec import structs

from gpubin.analysis.check.result import Verdict
from gpubin.inventory.parts import Part
from gpubin.model import Problem

_OVERRUN = re.compile(r"but (?:([\d,]+) remain|there are only ([\d,]+))$")
# A wrong size in a header gives the same signs.
_CUT_SHORT = "the file is cut short, or its header is wrong: "


def in_plain_words(
    problems: Sequence[Problem], rows: Sequence[Verdict], parts: Iterable[Part]
) -> tuple[list[Problem], list[Verdict]]:
    """The problems, and the verdicts that quote them."""
    sizes = {part.location.path: part.size for part in parts}
    cut = {each for each in problems if _runs_past(each, sizes.get(each.location.path))}
    messages = {each.message for each in cut}

    def reworded(row: Verdict) -> Verdict:
        lead, colon, quoted = row.reason.partition(": ")
        return structs.replace(row, reason=lead + colon + _CUT_SHORT + quoted) if quoted in messages else row

    plain = [structs.replace(each, message=_CUT_SHORT + each.message) if each in cut else each for each in problems]
    return plain, list(map(reworded, rows))


def _runs_past(problem: Problem, file_size: int | None) -> bool:
    """Whether the room that ran out was the file's, and not that of something inside it."""
    match = _OVERRUN.search(problem.message)
    if match is None or problem.location.decoded_offset is not None:
        return False
    if problem.location.offset is None:
        # It is about a member as a whole, whose archive ends too soon.
        return True
    return problem.location.offset + int((match[1] or match[2]).replace(",", "")) == file_size
