"""`precompile` against ptxas alone, on the same modules and cores."""

import os
from functools import partial

import gpubin
from benchmarks.reading import shell
from benchmarks.timing import GPUBIN, in_turn, time_within
from tests.support import corpus, tools

# The largest go first, as in gpubin.
BARE = 'ls -S "$2" | xargs -P "$3" -I{} "$1" -arch=sm_120 "$2/{}" -o {}.cubin'


def _compare(package, member, title, runs, scratch):
    library, ptxas = corpus.unpack(package, member), tools.need("ptxas")
    wanted = {row.module for row in gpubin.precompile(library, gpu="rtx5090", driver=580, ptxas=ptxas).rows}
    with gpubin.open(library) as binary:
        for image in (each for each in binary.objects() if each.id in wanted):
            (scratch / f"{image.id}.ptx").write_bytes(image.read().rstrip(b"\0"))
    flags = ["--for", "rtx5090", "--driver", "580", "--ptxas", ptxas]
    # Each run has an empty working folder, and so an empty cache.
    ours, theirs = in_turn(
        runs,
        [GPUBIN, "precompile", library, *flags, "--cache-dir", "cache", "-o", "out.so"],
        shell(BARE, ptxas, scratch, len(os.sched_getaffinity(0))),
    )
    yield time_within(f"`precompile --for rtx5090`, {title}", "ptxas on its PTX", ours, theirs, 1.2)


BENCHMARKS = {
    "nvjpeg-precompile": partial(_compare, "nvidia_nvjpeg_cu11-11.9.0.86-py3-none-manylinux", None, "nvJPEG 11.9"),
    "ctranslate2-precompile": partial(
        _compare, "ctranslate2-4.4.0", "ctranslate2.libs/libctranslate2-d3638643.so.4.4.0", "CTranslate2 4.4"
    ),
}
