"""Linked files take new loadable segments."""

import pytest

from gpubin.hosts.elf.edit.draft import Draft
from gpubin.hosts.elf.edit.resize import Place, make_room
from gpubin.hosts.elf.read import PT_LOAD, Segment
from gpubin.io.pieces import edited, joined
from gpubin.io.span import Span, align_up
from gpubin.model import Location
from tests.support import tools
from tests.support.cli import save

# Prints the text that ends each read-only segment above 256 MiB.
PROGRAM = b"""
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
static int show(struct dl_phdr_info* file, size_t size, void* data) {
    for (const ElfW(Phdr)* each = file->dlpi_phdr; each < file->dlpi_phdr + file->dlpi_phnum; each++)
        if (each->p_type == PT_LOAD && each->p_vaddr >> 28)
            printf("%.4s", (char*)file->dlpi_addr + each->p_vaddr + each->p_memsz - 4);
    return 1;
}
int main() { dl_iterate_phdr(show, 0); }
"""


def with_segment(data, address, text):
    draft = Draft(Span.of(data, Location("program")))
    offset = align_up(len(data), 4096)
    used = make_room(draft, Place(offset=offset, address=address, size=1 << 20))
    draft.append(offset + used, [text])
    last = max(index for index, each in enumerate(draft.segments) if each.p_type == PT_LOAD)
    size = used + len(text)
    draft.segments.insert(last + 1, Segment(PT_LOAD, 4, offset, address, address, size, size, 4096))
    return joined(edited(draft.elf.span, draft.edits()))


@pytest.mark.parametrize("linker", ["bfd", "gold", "mold"])
@pytest.mark.parametrize("kind", ["-pie", "-no-pie"])
def test_more_segments_than_there_are_spare_headers(tmp_path, linker, kind):
    tools.need(f"ld.{linker}")
    program = tmp_path / "program"
    tools.output(tools.need("gcc"), f"-fuse-ld={linker}", kind, save(tmp_path, PROGRAM, "a.c"), "-o", program)
    data = program.read_bytes()
    for number in range(1, 5):
        data = with_segment(data, number << 28, b"seg%d" % number)
    program.write_bytes(data)
    assert tools.output(program) == "seg1seg2seg3seg4"
