"""Libraries built to show one rule of `check`, and its verdict on them."""

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.raw import patch
from tests.support.cli import save


def cubin(sm, *names, toolkit=124):
    """The old header holds the toolkit's version, here 12.4, in `e_version`."""
    functions = [cuda.Function(name) for name in names or ["add_one"]]
    return patch(cuda.cubin(sm, functions, layout="old"), 20, "<I", toolkit)


def code(sm, *names, codec="none", suffix="", toolkit=124):
    return cuda.entry(cubin(sm, *names, toolkit=toolkit), sm, codec, suffix=suffix)


def ptx(sm, version="8.8"):
    entry = cuda.entry(cuda.ptx(f"sm_{sm}").replace(b"8.8", version.encode()), sm, kind=cuda.PTX)
    return patch(entry, 24, "<HH", *map(int, reversed(version.split("."))))


def library(*fatbins, rodata=b""):
    """Each fatbinary is a list of entries."""
    return hosts.elf({".rodata": rodata, ".nv_fatbin": b"".join(cuda.fatbin(*entries) for entries in fatbins)})


def hip_library(*bundles):
    return hosts.elf({".hip_fatbin": b"".join(amd.bundle(*each).ljust(4096, b"\0") for each in bundles)})


def only(source, gpu, **options):
    [row] = gpubin.check(source, gpu, **options).rows
    return row


def tree(folder, files):
    for name, data in files.items():
        save(folder, data, name)
    return folder
