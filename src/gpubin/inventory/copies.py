"""The input of a device link that stays beside its result. It has the same kernels again, with unfinished figures."""

import re
from collections.abc import Iterable, Iterator, Sequence

from gpubin.inventory.objects import CodeObject, Container, Part, without_link_input


def mark(library: Sequence[Part]) -> None:
    """Sets `relocatable_copy` on the objects of one file, or of all the members of one static archive."""
    inputs = {part for part in library if any(one.relocatable for one in part.containers)}
    forms = {one.format for part in inputs for one in part.containers if one.relocatable and one.format}

    def symbols(part: Part) -> set[bytes]:
        return _found((form.link_symbol for form in forms), part)

    # `ld -r` may have joined the input of a link with code that needs none. A stripped library has no symbols to ask.
    results = {
        part
        for part in (library if inputs else ())
        if _has_registered_code(part) and (_found((form.link_mark for form in forms), part) or not symbols(part))
    }
    # An archive may hold the result of linking some of its members, or only code that has nothing to do with them.
    linked = {name for part in results for name in symbols(part)} if inputs - results else set()
    for part in library:
        is_linked = part in results or bool(linked and part in inputs and linked & symbols(part))
        for container in part.containers:
            for found in _copies_in(container, is_linked=is_linked):
                found.relocatable_copy = True


def _found(patterns: Iterable[re.Pattern[bytes] | None], part: Part) -> set[bytes]:
    """Outside its GPU sections, which are most of a large library."""
    if part.span is None:
        return set()
    view, start = part.span.view(), part.span.start
    edges = sorted(edge - start for one in part.gpu_sections for edge in (one.start, one.start + one.size))
    gaps = list(zip([0, *edges[1::2]], [*edges[::2], len(view)], strict=True))
    return {match for one in patterns if one for gap in gaps for match in one.findall(view, *gap)}


def _has_registered_code(part: Part) -> bool:
    return any(one.found_by == "section" and one.objects and not one.relocatable for one in part.containers)


def _copies_in(container: Container, *, is_linked: bool) -> Iterable[CodeObject]:
    if container.relocatable:
        return container.objects if is_linked else ()
    loadable = without_link_input(container.objects)
    return set(container.objects).difference(loadable) if 0 < len(loadable) < len(container.objects) else ()


def without_copies(libraries: Iterable[list[CodeObject]]) -> Iterator[CodeObject]:
    """Where a filter has left only copies of a library's code, they are what was asked for."""
    for objects in libraries:
        yield from [found for found in objects if not found.relocatable_copy] or objects
