"""Reading one container, or a run of them, whatever the format."""

from gpubin import registry
from gpubin.errors import LimitError, ReadError
from gpubin.inventory.parts import Container
from gpubin.io.limits import Limits, Meter
from gpubin.io.span import Span
from gpubin.model import FoundBy, Problem
from gpubin.vendors.entry import Entry
from gpubin.vendors.interface import Bare, ContainerFormat


def format_at(span: Span) -> ContainerFormat | None:
    return registry.index().container_format(span.peek(32))


def read_container(
    form: ContainerFormat, span: Span, found_by: FoundBy, meter: Meter
) -> tuple[Container, Problem | None]:
    """The container that starts `span`, with every entry before the first fault. Raises if its end is unknown."""
    size = form.extent(span, meter)
    container = Container(form, span.sub(0, min(size, span.size)), found_by, [], form.link_only)
    problem = None
    try:
        for entry in form.entries(container.span, meter):
            if entry.nested and entry.stream.codec == "none" and (inner := format_at(entry.stream.span)):
                container.entries += inner.entries(entry.stream.span, meter)
            else:
                container.entries.append(entry)
    except ReadError as error:
        problem = error.problem
    if size > span.size:
        problem = span.damage(f"{form.name} declares {size:,} bytes but {span.size:,} remain").problem
    return container, problem


def read_run(span: Span, found_by: FoundBy, meter: Meter, problems: list[Problem]) -> tuple[list[Container], int]:
    """Containers that follow one another with zeros between, and the offset at which reading had to stop."""
    found: list[Container] = []
    offset = 0
    while (offset := span.skip_zeros(offset)) < span.size:
        remainder = span.sub(offset)
        try:
            form = format_at(remainder)
            if form is None:
                raise remainder.damage(f"expected a fatbinary or bundle; the last {remainder.size:,} bytes are not one")
            container, problem = read_container(form, remainder, found_by, meter)
        except ReadError as error:
            problems.append(error.problem)
            return found, span.size if isinstance(error, LimitError) else offset + 1
        found += _split_by_label(container) if container.is_outsourced else [container]
        if problem is not None:
            problems.append(problem)
            if problem.kind == "damaged" and form.signature is not None:
                # Its length is in doubt, so the next container may start anywhere after the last good entry.
                images = [entry.stream.span for entry in container.entries]
                ends = [image.start + image.size - remainder.start for image in images]
                container.span = remainder.sub(0, max([len(form.magic), *ends]))
                return found, offset + container.span.size
            if meter.left < 0:
                break
        offset += container.span.size
    return found, span.size


def _split_by_label(archive: Container) -> list[Container]:
    """Each label stands for one container of the library that the code was moved out of."""
    by_label: dict[str | None, list[Entry]] = {}
    for entry in archive.entries:
        by_label.setdefault(entry.label, []).append(entry)
    return [Container(archive.format, archive.span, archive.found_by, entries) for entries in by_label.values()]


def around(bare: Bare, found_by: FoundBy) -> Container:
    """A container for an object that has none."""
    return Container(None, bare.entry.stream.span, found_by, [bare.entry], bare.relocatable)


def header_bytes(container: Container, limits: Limits) -> int:
    """How much of the container is headers and tables, as opposed to payloads and padding."""
    form, span = container.format, container.span
    if form is None:
        return 0
    if form.header_bytes is not None:
        return form.header_bytes(span, limits.meter(span))
    return max(span.size - sum(stream.span.size for stream in {entry.stream for entry in container.entries}), 0)
