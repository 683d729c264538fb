"""`list`, `kernels` and the summary on published libraries, with search on."""

import subprocess
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

from benchmarks.timing import GPUBIN, faster, in_turn, memory_within, smaller, time_within
from tests.support import corpus, tools
from tests.support.oracles import llvm
from tests.support.oracles.sections import section_bytes

HERE = Path(__file__).parent
RES_USAGE = "`cuobjdump -res-usage`"

# objdump writes beside its input, hence the link.
PLAIN_BUNDLES = """
ln -s "$3" lib
"$1" --offloading lib
"$2" --notes lib.*hip*
"""
# objdump extracts wrong bytes from compressed bundles, so each goes through the bundler. Cutting the section into
# bundles is done beforehand and not timed.
COMPRESSED_BUNDLES = """
for bundle in "$3"/*.bundle; do
    targets= outputs=
    for id in $("$1" --type=o --input="$bundle" --list | grep -v ^host-); do
        targets=$targets,$id outputs="$outputs --output=$id.co"
    done
    "$1" --type=o --input="$bundle" --unbundle --targets="${targets#,}" $outputs
    "$2" --notes *.co
    rm *.co
done
"""
# cuobjdump exits 255 for a library without device code.
EACH_LIBRARY = """
"$1" -q "$3"
find . -type f \\( -name '*.so' -o -name '*.so.*' \\) | while read -r library; do
    "$2" -res-usage "$library" || [ $? = 255 ]
done
"""


def shell(script, *arguments):
    return ["sh", "-ec", script, "sh", *arguments]


def kernels(path, expected=None):
    """The `kernels` command, after one untimed run that warms the page cache and proves that the work is all done."""
    command = [GPUBIN, "kernels", path, "--format", "jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        count = sum(1 for _ in process.stdout)
    if process.returncode or not count or expected not in (None, count):
        raise RuntimeError(f"{path}: {count} rows and exit {process.returncode}; the peer gives {expected} rows")
    return command


def pinned_rows(package):
    return corpus.find(package).members[0].functions


def torch_kernels(runs, scratch):
    path = corpus.unpack("torch")
    with path.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".nv_fatbin")
    command = kernels(path, pinned_rows("torch"))
    one_job, ours, table, theirs, floor = in_turn(
        runs,
        [*command, "--jobs=1"],
        [*command, "--jobs=2"],
        [GPUBIN, "kernels", path, "--jobs=2"],
        [tools.cuobjdump(), "-res-usage", path],
        [sys.executable, HERE / "_decompress.py", path, section["sh_offset"], section["sh_size"]],
    )
    work = f"`kernels`, {path.name}"
    yield faster(work, "gpubin with one job", ours, one_job, 1.7)
    yield faster(work, RES_USAGE, ours, theirs, 5)
    yield smaller(work, RES_USAGE, ours, theirs, 15)
    yield time_within(work, "bare decompression on two threads", ours, floor, 1.6)
    yield time_within(f"{work}, as a table with demangled names", "`--format jsonl`", table, ours, 1.25)


def cusparse_kernels(runs, scratch):
    path = corpus.unpack("nvidia-cusparse")
    # No pinned count applies: gpubin also lists PTX entries and what its search finds.
    command = kernels(path)
    ours, cubins, theirs = in_turn(runs, command, [*command, "--kind=cubin"], [tools.cuobjdump(), "-res-usage", path])
    yield faster(f"`kernels`, {path.name}", RES_USAGE, ours, theirs, 1.3)
    yield faster(f"`kernels --kind cubin`, {path.name}", RES_USAGE, cubins, theirs, 1.6)


def torch_list(runs, scratch):
    path = corpus.unpack("torch")
    costs = in_turn(runs, [GPUBIN, "list", path], [tools.cuobjdump(), "-lelf", path])
    yield faster(f"`list`, {path.name}", "`cuobjdump -lelf`", *costs, 10)


def _amd_kernels(runs, package, script, extractor, source):
    path = corpus.unpack(package)
    peer = shell(script, tools.llvm_tool(extractor, oldest=22), tools.llvm_tool("llvm-readelf"), source)
    costs = in_turn(runs, kernels(path, pinned_rows(package)), peer)
    return faster(f"`kernels`, {package}", f"`{extractor}`, then `llvm-readelf --notes`", *costs, 5)


def rocsparse_kernels(runs, scratch):
    yield _amd_kernels(runs, "librocsparse0", PLAIN_BUNDLES, "llvm-objdump", corpus.unpack("librocsparse0"))


def pjrt_kernels(runs, scratch):
    for number, bundle in enumerate(llvm.bundles(corpus.unpack("jax-rocm10-pjrt"))):
        (scratch / f"{number}.bundle").write_bytes(bundle)
    yield _amd_kernels(runs, "jax-rocm10-pjrt", COMPRESSED_BUNDLES, "clang-offload-bundler", scratch)


def torch_summary(runs, scratch):
    wheel = corpus.fetch("torch")
    costs = in_turn(runs, [GPUBIN, wheel], shell(EACH_LIBRARY, tools.need("unzip"), tools.cuobjdump(), wheel))
    yield faster("summary, the torch wheel", f"`unzip`, then {RES_USAGE} on each library", *costs, 4)


def torch_name(runs, scratch):
    wheel = corpus.fetch("torch")
    libraries = [f"torch/lib/libtorch_{name}.so" for name in ("cuda", "cuda_linalg", "nvshmem")]
    codecs = ("zlib", "zlib-ng")
    ours, *floors = in_turn(
        runs,
        [GPUBIN, "kernels", wheel, "--name", "*softmax*", "--target", "sm_90"],
        *([sys.executable, HERE / "_inflate.py", codec, wheel, *libraries] for codec in codecs),
    )
    work = "`kernels --name '*softmax*' --target sm_90`, the torch wheel"
    for codec, floor in zip(codecs, floors, strict=True):
        yield time_within(work, f"inflating its GPU libraries on two threads, with {codec}", ours, floor, 1.3)


def startup(runs, scratch):
    path = HERE.parent / "tests/samples/minimal/both-vendors.so"
    costs = in_turn(10 * runs, [GPUBIN, "list", path], [sys.executable, "-c", "import argparse, msgspec"])
    yield time_within("`list`, a 1 KB library", "Python, importing argparse and msgspec", *costs, 3)


def _tenfold(runs, scratch, what, containers):
    """Containers back to back are a valid file, so ten copies are exactly ten times the work."""
    for copies in (1, 10):
        with (scratch / str(copies)).open("wb") as file:
            file.writelines([containers] * copies)
    large, small = in_turn(runs, kernels(scratch / "10"), kernels(scratch / "1"))
    work, peer = f"`kernels`, ten copies of {what}", "gpubin on one copy"
    yield time_within(work, peer, large, small, 11)
    yield memory_within(work, peer, large, small, 1.5)


def cuda_scaling(runs, scratch):
    section = section_bytes(corpus.unpack("nvidia-cusparse"), ".nv_fatbin")
    yield from _tenfold(runs, scratch, "cuSPARSE's fatbinaries", section)


def amd_scaling(runs, scratch):
    bundles = llvm.bundles(corpus.unpack("jax-rocm10-pjrt"))[::4]
    yield from _tenfold(runs, scratch, "a quarter of jax-rocm10-pjrt's bundles", b"".join(bundles))


BENCHMARKS = {
    function.__name__.replace("_", "-"): function
    for function in (
        torch_kernels,
        cusparse_kernels,
        torch_list,
        rocsparse_kernels,
        pjrt_kernels,
        torch_summary,
        torch_name,
        startup,
        cuda_scaling,
        amd_scaling,
    )
}
