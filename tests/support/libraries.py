"""Libraries that reading samples in a way of its own: a package's extra, and one with a very large image."""

from tests.support import compile
from tests.support.builders import cuda
from tests.support.checking import code, cubin, library, ptx, tree

GENERAL = [code(75), code(80), code(90), ptx(80, "8.0")]
HOPPER = [code(90, suffix="a")]


def with_extra(folder, general, extra, *, owner="a"):
    files = {"a/general.so": library(general), "a/extra.so": library(extra)}
    records = {"a-1.dist-info/RECORD": b"a/general.so,,\n", "b-1.dist-info/RECORD": b""}
    records[f"{owner}-1.dist-info/RECORD"] += b"a/extra.so,,\n"
    return tree(folder, files | records)


def compiled(folder, name, statement):
    source = f"__global__ void {name}(int* p) {{ {statement} }}"
    return compile.cuda_object(folder / f"{name}.o", "sm_80", "sm_86", source=source)


LARGE = cuda.cubin(90, [cuda.Function("large", code=bytes(40 << 20))], layout="old")


def with_largest(image):
    return library(*[[code(80), code(90)]] * 2, [code(80), cuda.entry(image, 90, "zstd")])


SOUND, ZEROED = with_largest(LARGE), with_largest(cubin(90)[:64].ljust(len(LARGE), b"\0"))
