"""Finding the containers in one file that is not an archive."""

import bisect

from gpubin import registry
from gpubin.errors import ReadError
from gpubin.hosts.interface import Section
from gpubin.inventory.inputs import Options
from gpubin.inventory.parts import Container, Part
from gpubin.inventory.walk import containers
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import FoundBy, Problem
from gpubin.vendors.interface import ContainerFormat


def locate(part: Part, span: Span, head: bytes, options: Options, *, must_be_whole: bool = False) -> None:
    """Fill in the part's format, containers and problems. `head` is its first 64 bytes.

    With `must_be_whole`, a host file that is cut short is a problem even if all its GPU code is there.
    """
    meter = options.limits.meter(span)
    try:
        if _read_gpu_file(part, span, head, meter):
            part.is_gpu_file = True
            if options.search:
                _search_after_bare_object(part, span, head, meter)
        else:
            sections = _sections(part, span, head, meter)
            if part.host and sections:
                part.strippable = part.host.strippable(span, sections)
            known = _read_sections(part, span, sections, meter) if sections else []
            if must_be_whole and not part.problems:
                _note_missing_end(part, span, sections)
            if options.search or options.deep_search:
                _search_between(part, span, sections, known, meter, options.deep_search)
    except ReadError as error:
        part.problems.append(error.problem)
    part.containers.sort(key=lambda container: container.span.start)
    for container in part.containers:
        for entry in container.entries:
            if entry.nested:
                message = "a fatbinary inside this entry was not looked into; extract it, and give gpubin that file"
                part.problems.append(Problem(entry.stream.span.location(), "unsupported", message))


def starts_code(start: Span, options: Options) -> bool:
    """Whether a file that begins with these bytes is a host file or GPU code."""
    head, index = start.peek(64), registry.index()
    if index.container_format(head) or any(host.sniff(start, head) for host in registry.HOSTS):
        return True
    return any(kind.as_file and kind.as_file(start, head, options.limits.meter(start)) for kind in index.kinds.values())


def _search_after_bare_object(part: Part, span: Span, head: bytes, meter: Meter) -> None:
    """A file that starts with a code object may be several of them, one after another."""
    if part.gpu_sections:
        return
    kind = registry.index().kinds[part.containers[0].entries[0].kind]
    if kind.extent is None or kind.as_file is None:
        return
    try:
        end = kind.extent(span, meter)
    except ReadError:
        # Reading the object itself reports it.
        return
    more = containers.search(span.sub(end), meter, part.problems, found_by="search", reach="usual")
    if more and (first := kind.as_file(span.sub(0, end), head, meter)):
        part.containers = [containers.around(first, "file"), *more]


def _read_gpu_file(part: Part, span: Span, head: bytes, meter: Meter) -> bool:
    index = registry.index()
    # Text can start with a magic number that is made of letters. A real header has zeros close behind it.
    if index.container_format(head) and (b"\0" in head or len(head) < 8 or not head.isascii()):
        _read_run(part, span, "file", meter)
        return True
    for kind in index.kinds.values():
        if kind.as_file and (bare := kind.as_file(span, head, meter)):
            part.containers.append(containers.around(bare, "file"))
            return True
    return False


def _read_run(part: Part, span: Span, found_by: FoundBy, meter: Meter) -> list[Container]:
    found, stopped = containers.read_run(span, found_by, meter, part.problems)
    if stopped < span.size:
        # After damage, the containers further on can still be found by their signatures.
        found += containers.search(span.sub(stopped), meter, part.problems, found_by=found_by, reach="containers")
    part.containers += found
    part.gpu_sections.append(span)
    return found


def _sections(part: Part, span: Span, head: bytes, meter: Meter) -> list[Section]:
    try:
        part.host = next((host for host in registry.HOSTS if host.sniff(span, head)), None)
        return part.host.sections(span, meter) if part.host else []
    except ReadError as error:
        part.problems.append(error.problem)
        return []


def _note_missing_end(part: Part, span: Span, sections: list[Section]) -> None:
    end = max((section.offset + section.size for section in sections if section.size), default=0)
    if end > span.size:
        message = f"it is cut short: its sections need {end:,} bytes but it has {span.size:,}"
        part.problems.append(span.damage(message, span.size).problem)


def _read_sections(part: Part, span: Span, sections: list[Section], meter: Meter) -> list[Section]:
    """Read the sections that are known to hold GPU code, and return them in file order."""
    index = registry.index()
    emptied = _read_reference(part, span, sections)
    by_prefix = {form.image_section_prefix: form for form in index.containers if form.image_section_prefix}
    prefixes = tuple(by_prefix)
    wanted = {section for section in sections if section.name in index.sections or section.name.startswith(prefixes)}
    known: list[Section] = []
    images: dict[ContainerFormat, list[tuple[str, Span]]] = {}
    for section in sorted(
        (each for each in wanted if each.size), key=lambda each: (each.offset, -each.size, each.name)
    ):
        if known and section.offset < known[-1].offset + known[-1].size:
            if section[1:] != known[-1][1:]:
                message = f"section {section.name} overlaps {known[-1].name}; their shared bytes were read once"
                part.problems.append(span.damage(message, known[-1].offset).problem)
            continue
        if section.offset + section.size > span.size:
            part.problems.append(span.overrun(f"section {section.name}", section.offset, section.size).problem)
            if section.offset >= span.size:
                continue
            section = section._replace(size=span.size - section.offset)
        known.append(section)
        data = span.sub(section.offset, section.size).as_section(section.name)
        if prefix := next(filter(section.name.startswith, prefixes), None):
            images.setdefault(by_prefix[prefix], []).append((section.name.removeprefix(prefix), data))
        elif section.name not in emptied:
            for container in _read_run(part, data, "section", meter):
                container.relocatable |= index.sections[section.name]
    for form, named in images.items():
        for entries, awaits_link in form.from_image_sections(named) if form.from_image_sections else ():
            part.containers.append(Container(None, entries[0].stream.span, "section", entries, awaits_link))
    return known


def _read_reference(part: Part, span: Span, sections: list[Section]) -> frozenset[str]:
    """Notes where the code went, if it was moved to an archive. Returns the sections that this left as scraps."""
    for form in registry.index().containers:
        if form.outsourcing and (marker := form.outsourcing.marker(span, sections)):
            try:
                data = span.sub(marker.offset, marker.size, marker.name).as_section(marker.name)
                part.moved_to = form.outsourcing.read(data)
            except ReadError as error:
                part.problems.append(error.problem)
            return form.outsourcing.emptied_sections
    return frozenset()


def _search_between(
    part: Part, span: Span, sections: list[Section], known: list[Section], meter: Meter, deep: bool
) -> None:
    ordered = sorted((section for section in sections if section.size), key=lambda section: section.offset)
    offsets = [section.offset for section in ordered]

    def in_section(hit: Span) -> Span:
        offset = hit.start - span.start
        index = bisect.bisect_right(offsets, offset) - 1
        if index < 0 or offset >= ordered[index].offset + ordered[index].size:
            return hit
        return span.sub(offsets[index]).as_section(ordered[index].name).sub(offset - offsets[index], hit.size)

    starts = [0, *(section.offset + section.size for section in known)]
    for start, end in zip(starts, [*(section.offset for section in known), span.size], strict=True):
        gap = span.sub(start, end - start)
        part.containers += containers.search(
            gap, meter, part.problems, found_by="search", reach="deep" if deep else "usual", place=in_section
        )
