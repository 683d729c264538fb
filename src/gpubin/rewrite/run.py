"""The six steps of a rewrite, which `prune` and `precompile` share."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from gpubin.io.span import escaped
from gpubin.rewrite.build.changes import Changes, build
from gpubin.rewrite.output.copy import Copy
from gpubin.rewrite.output.in_place import InPlace
from gpubin.rewrite.output.interface import DryRun
from gpubin.rewrite.plan import Plan
from gpubin.rewrite.request import Original, Request, opened
from gpubin.rewrite.verify import Verified, verify

R = TypeVar("R")


class Rewritten(Struct, frozen=True, kw_only=True):
    path: str | None
    changes: Changes
    verified: Verified
    warnings: tuple[str, ...]
    reinstall: str | None


def rewrite(request: Request, make_plan: Callable[[Original], Plan], report: Callable[[Original, Rewritten], R]) -> R:
    """Nothing that a user can see changes before the commit. `report` comes before it, and so can read the original."""
    with contextlib.ExitStack() as cleanup:
        output = (InPlace if request.in_place else DryRun if request.output is None else Copy)(request, cleanup)
        with opened(request, output.scope) as original:
            plan = make_plan(original)
            changes = build(original, plan)
            staged = output.stage(original, changes)
            verified = verify(original, plan, changes, staged)
            records = output.update_records(changes.run)

            warnings = tuple(map(escaped, [*changes.warnings, *records.warnings]))
            done = Rewritten(
                path=output.path, changes=changes, verified=verified, warnings=warnings, reinstall=records.reinstall
            )
            result = report(original, done)
        # The original has been closed, since Windows cannot replace a file that is open.
        output.commit(changes.run)
    return result
