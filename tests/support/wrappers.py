"""What the wrappers of a linked ELF file point at, in a running process or in the file. Nothing here imports gpubin."""

import hashlib
import struct
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import zstandard
from elftools.elf.elffile import ELFFile

from tests.support import tools

# Loads the library named, if any, calls its `check`, and then answers requests to read memory.
SERVER = r"""
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
extern "C" int check() __attribute__((weak));
int main(int count, char** words) {
    void* handle = dlopen(count > 1 ? words[1] : nullptr, RTLD_LAZY);
    if (!handle) return fputs(dlerror(), stderr), 3;
    auto run = count > 1 ? (int (*)())dlsym(handle, "check") : check;
    if (run && run() != 42) return fputs("check() gave the wrong answer", stderr), 4;
    link_map* map;
    dlinfo(handle, RTLD_DI_LINKMAP, &map);
    fwrite(&map->l_addr, 8, 1, stdout);
    for (size_t ask[2]; !fflush(stdout) && fread(ask, 8, 2, stdin) == 2;) fwrite((char*)ask[0], 1, ask[1], stdout);
}
"""
# What may move to make room for a program header.
_LOADER_TABLES = (".interp", ".note", ".hash", ".gnu.hash", ".dynsym", ".dynstr", ".gnu.version", ".relr.dyn")


HISTORY = b"\0gpubin-history "


def entry_without_history(data):
    """The history ends the header of a fatbinary's first entry."""
    size = int.from_bytes(data[4:8], "little")
    start = data.find(HISTORY, 64, size)
    return data if start < 0 else data[:4] + struct.pack("<I", start) + data[8:start] + data[size:]


class LoadError(Exception):
    pass


@cache
def _server():
    folder = TemporaryDirectory()
    Path(folder.name, "server.cpp").write_text(SERVER)
    tools.output(tools.need("g++"), "server.cpp", "-ldl", "-o", "server", cwd=folder.name)
    return folder


def in_memory(path, *, executable=False):
    """The images behind each wrapper once the file is loaded. An executable must have `SERVER` as its main."""
    command = [path] if executable else [Path(_server().name, "server"), path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with open(path, "rb") as file, subprocess.Popen(command, **pipes) as process:

        def receive(size):
            if len(data := process.stdout.read(size)) < size:
                raise LoadError(f"{path} ended with {process.wait()}: {process.stderr.read().decode()}")
            return data

        def read(address, size):
            process.stdin.write(struct.pack("<QQ", address, size))
            process.stdin.flush()
            return receive(size)

        base = int.from_bytes(receive(8), "little")
        found = [_images(read, _word(read, base + place)) for place in _places(ELFFile(file))]
    assert process.returncode == 0
    return found


def in_file(path):
    """The same, by mapping segments and applying relocations as a loader would."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        loads = [segment.header for segment in elf.iter_segments("PT_LOAD")]

        def read(address, size):
            (load,) = (each for each in loads if 0 <= address - each.p_vaddr <= each.p_filesz - size)
            file.seek(load.p_offset + address - load.p_vaddr)
            return file.read(size)

        pointers = {place: _word(read, place) for place in _places(elf)}
        for table in elf.iter_sections("SHT_RELA"):
            for place, _, symbol, addend in struct.iter_unpack("<QIIq", table.data()):
                if place in pointers and table["sh_flags"] & 2:
                    value = symbol and elf.get_section(table["sh_link"]).get_symbol(symbol)["st_value"]
                    pointers[place] = value + addend
        return [_images(read, pointer) for pointer in pointers.values()]


def _word(read, address):
    return int.from_bytes(read(address, 8), "little")


def _places(elf):
    return [
        section["sh_addr"] + offset + 8
        for name, magic in ((".nvFatBinSegment", b"\xb1\x43\x62\x46"), (".hipFatBinSegment", b"FPIH"))
        if (section := elf.get_section_by_name(name)) is not None
        for data in [section.data()]
        for offset in range(0, len(data), 8)
        if data[offset : offset + 4] == magic
    ]


def _images(read, start):
    """The target and hash of each image in the container at this address."""
    magic, found = read(start, 4), []
    if magic == b"CCOB":
        _, version, _, total = struct.unpack("<4sHHI", read(start, 12))
        plain = zstandard.decompress(read(start, total)[{2: 24, 3: 32}[version] :])
        return _images(lambda offset, size: plain[offset : offset + size], 0)
    if magic == b"\x50\xed\x55\xba":
        assert start % 8 == 0
        position, end = start + 16, start + 16 + _word(read, start + 8)
        while position < end:
            kind, header, payload, number = struct.unpack("<H2xIQ12xI", read(position, 32))
            found.append(
                (
                    f"{'compute' if kind == 1 else 'sm'}_{number}",
                    entry_without_history(read(position, header + payload)),
                )
            )
            position += header + payload
        assert position == end
    else:
        assert read(start, 24) == b"__CLANG_OFFLOAD_BUNDLE__"
        position = start + 32
        for _ in range(_word(read, start + 24)):
            offset, size, id_size = struct.unpack("<QQQ", read(position, 24))
            if size:
                found.append((read(position + 24, id_size).decode().split("--")[-1], read(start + offset, size)))
            position += 24 + id_size
    return [(target, hashlib.sha256(data).hexdigest()) for target, data in found]


def only(wrappers, *targets):
    """What should be left of each container, all of which must have one of the targets."""
    kept = [[image for image in images if image[0] in targets] for images in wrappers]
    assert kept and all(kept)
    return kept


def assert_same_layout(old, new):
    """A loader can map `new`, and finds everything but the GPU code where it was."""
    with open(old, "rb") as old_file, open(new, "rb") as new_file:
        before, after = ELFFile(old_file), ELFFile(new_file)
        loads = [segment.header for segment in after.iter_segments("PT_LOAD")]
        assert [each.p_vaddr for each in loads] == sorted(each.p_vaddr for each in loads)
        assert all((each.p_vaddr - each.p_offset) % each.p_align == 0 for each in loads)
        for was, now in zip(before.iter_sections(), after.iter_sections(), strict=True):
            assert was.name == now.name
            if was["sh_addr"] != now["sh_addr"]:
                assert now.name.startswith(_LOADER_TABLES) and was["sh_size"] == now["sh_size"], now.name
            if now["sh_flags"] & 2 and now["sh_size"] and now["sh_type"] != "SHT_NOBITS":
                assert list(after.address_offsets(now["sh_addr"], now["sh_size"])) == [now["sh_offset"]], now.name
            if now.name in (".text", ".rodata", ".eh_frame", ".eh_frame_hdr", ".gcc_except_table"):
                assert was.data() == now.data(), now.name
        for segment in after.iter_segments():
            if segment["p_type"] in ("PT_DYNAMIC", "PT_GNU_EH_FRAME", "PT_TLS") and segment["p_filesz"]:
                assert list(after.address_offsets(segment["p_vaddr"])) == [segment["p_offset"]]
    readelf = [tools.need("readelf"), "--wide", "--segments", "--sections", "--dynamic", "--notes"]
    complaints = [subprocess.run([*readelf, path], capture_output=True).stderr.count(b"\n") for path in (old, new)]
    assert complaints[1] <= complaints[0]
