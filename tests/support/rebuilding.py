"""Rebuilding one file with a plan that strips it."""

from gpubin.inventory.binary import opened
from gpubin.io.pieces import chunks
from gpubin.io.span import Span
from gpubin.rewrite.build.file import rebuild_file
from gpubin.rewrite.plan import Plan
from gpubin.vendors.entry import Revision


def rebuilt(old, keep=None, new=None):
    """The new file and what `rebuild_file` said. `keep` names the targets that stay, if not all do."""
    new, plan = new or old.with_name(f"rebuilt-{old.name}"), Plan(strip=True)
    with opened(old) as inventory, new.open("wb") as out:
        (part,) = inventory.parts()
        for each in part.containers if keep else []:
            flags = [image.target in keep for image in each.objects]
            if any(flags) and not all(flags) and each.found_by != "search":
                meter = inventory.limits.meter(each.span)
                plan.containers[each] = each.format.rewrite(each.span, each.entries, Revision(flags), meter)
                plan.dropped.update(image for image in each.objects if image.target not in keep)
        result = rebuild_file(part, part.span or Span.of(old.read_bytes(), part.location), plan)
        out.writelines(chunks(result.pieces))
    new.chmod(0o755)
    return new, result
