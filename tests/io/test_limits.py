"""Inputs that would cost too much are refused, and their siblings are still read."""

import json
import struct
import subprocess
import sys

import pytest

import gpubin
from gpubin.inventory import demangler
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.cuda import entry, fatbin
from tests.support.builders.raw import patch, zstd_zeros
from tests.support.cli import pick, report, rows, save

GIB = 1 << 30
SIBLING = cuda.library(90)


def padded_cubin(size):
    return cuda.cubin(80, [cuda.Function(code=bytes(size))])


def false_zip_size(size):
    data = hosts.zipped({"big.so": cuda.library(80) + bytes(1 << 20)})
    return patch(patch(data, 22, "<I", size), data.rindex(b"PK\x01\x02") + 24, "<I", size)


def nested(data, depth, wrap=hosts.zipped):
    for _ in range(depth):
        data = wrap({"inner": data})
    return data


def aliased_sections(step):
    """5,000 sections over the same 4,000 entries, each `step` bytes longer than the one before."""
    data = fatbin(*[entry(b"", kind=cuda.LTOIR)] * 4000)
    sizes = [len(data) + n * step for n in range(5000)]
    padded = data.ljust(sizes[-1], b"\0")
    return hosts.elf([hosts.Section(".nv_fatbin", padded, size=size, alias=n > 0) for n, size in enumerate(sizes)])


def aliased_records(count=3000):
    """Kernels whose attribute sections all cover the same 240 KB."""
    functions = [cuda.Function(f"k{n}", shared=0, params=()) for n in range(count)]
    records = cuda.record(0x05, "3I", 1, 1, 1) * 15_000
    extra = [hosts.Section(f".nv.info.k{n}", records, cuda.INFO, 2, 4 + 2 * n, alias=n > 0) for n in range(count)]
    return cuda.cubin(80, functions, extra=extra)


def aliased_bundle_entries(count=5000):
    name = amd.entry_id("gfx900").encode()
    code = amd.code_object(kernels=[amd.kernel(f"k{n}") for n in range(2000)])
    row = struct.pack("<QQQ", 32 + count * (24 + len(name)), len(code), len(name)) + name
    return amd.BUNDLE_MAGIC + struct.pack("<Q", count) + row * count + code


def chained_frames():
    """Search hits whose one zstd block holds the next hit's header, so that each runs on to the end of the file."""
    head = b"CCOB\1\0\1\0" + bytes(12) + b"\x28\xb5\x2f\xfd\0\x58"
    return b"x" + (head + (len(head) << 3).to_bytes(3, "little")) * 20_000


def shared_name_table():
    header = patch(patch(cuda.cubin()[:64], 40, "<Q", 64), 60, "<HH", 2, 1)
    hit = header + bytes(64) + struct.pack("<IIQQQQIIQQ", 0, 3, 0, 0, 1 << 20, 1 << 20, 0, 0, 0, 0)
    return (b"x" + hit * 5000).ljust(3 << 20, b"\0")


def call_chain(count=4000):
    """Each kernel reaches a different run of variables, so no sum can be used twice."""
    link = ".func f{0} {{ .shared .b8 v; call f{1}; }} .entry k{0} {{ call f{0}; }}"
    functions = "".join(link.format(n, n + 1) for n in range(count))
    return cuda.ptx(body=".shared .b8 s[4];" + functions + " " * 300_000)


LZ4_ZEROS = b"\x1f\0\1\0" + b"\xff" * 2_000_000 + b"\0\x50" + bytes(5)
HOSTILE = {
    "zstd entry declares a terabyte": lambda: fatbin(entry(codec="zstd", decoded=1 << 40)),
    "zstd entry declares a gigabyte": lambda: fatbin(entry(codec="zstd", decoded=GIB)),
    "lz4 entry declares a gigabyte": lambda: fatbin(entry(codec="lz4", decoded=GIB)),
    "entry bomb, declared": lambda: fatbin(entry(codec="zstd", stored=zstd_zeros(4 * GIB), decoded=4 * GIB)),
    "entry bomb under the unit limit": lambda: fatbin(entry(codec="zstd", stored=zstd_zeros(GIB), decoded=GIB)),
    "entry bomb, hidden": lambda: fatbin(entry(codec="zstd", stored=zstd_zeros(4 * GIB))),
    "ccob declares a terabyte": lambda: amd.ccob(decoded=1 << 40),
    "zlib ccob declares a gigabyte": lambda: amd.ccob(codec="zlib", decoded=GIB),
    "ccob bomb, declared": lambda: amd.ccob(stored=zstd_zeros(4 * GIB, amd.bundle()), decoded=4 * GIB),
    "ccob v1 bomb, hidden": lambda: amd.ccob(version=1, stored=zstd_zeros(4 * GIB, amd.bundle())),
    "bundle declares 2**60 entries": lambda: patch(amd.bundle(), 24, "<Q", 1 << 60),
    "group declares 2**31 members": lambda: patch(fatbin(cuda.group([(cuda.cubin(), 80, "")])), 80, "<I", 1 << 31),
    "zip member declares too much": lambda: false_zip_size(0xF0000000),
    "zip member declares too little": lambda: false_zip_size(2000),
    "nested zips": lambda: nested(cuda.cubin(), 50),
    "nested archives": lambda: nested(cuda.cubin(), 2000, hosts.ar),
    "aliased sections": lambda: aliased_sections(step=8),
    "aliased attribute records": aliased_records,
    "aliased bundle entries": aliased_bundle_entries,
    "lz4 entry bomb": lambda: fatbin(entry(codec="lz4", stored=LZ4_ZEROS, decoded=255 * 2_000_000 + 25)),
    "tiny zstd blocks": lambda: amd.ccob(
        version=1, stored=b"\x28\xb5\x2f\xfd\0\x58" + b"\x08\0\0x" * 99_999 + b"\1\0\0"
    ),
    "chained zstd frames": chained_frames,
    "tiny notes": lambda: amd.code_object(notes=[struct.pack("<III", 0, 0, 1) * 100_000]),
    "false hits that share a name table": shared_name_table,
    "ptx call chain": call_chain,
}
# The child reports its own peak, since a forked process inherits its parent's in ru_maxrss.
MEASURED = """
import sys
from gpubin.cli.main import main
code = main(sys.argv[1:])
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
sys.exit(code)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("case", HOSTILE)
def test_the_defaults_refuse_hostile_input_in_little_memory(case, tmp_path):
    path = save(tmp_path, hosts.ar({"bad": HOSTILE[case](), "good": SIBLING}))
    command = [sys.executable, "-c", MEASURED, "kernels", path, "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 3, done.stderr[-1000:]
    document = json.loads(done.stdout)
    assert ("good", "sm_90") in pick(document["rows"], "member", "target")
    assert {member.split("!")[0] for member in pick(document["problems"], "member")} == {"bad"}
    assert set(pick(document["problems"], "kind")) <= {"limit", "damaged"}
    assert int(done.stderr.split()[-2]) < 300_000


@pytest.mark.parametrize(
    "big",
    [
        fatbin(entry(padded_cubin(1 << 20), codec="zstd")),
        fatbin(entry(padded_cubin(1 << 20), codec="lz4")),
        fatbin(cuda.group([(padded_cubin(1 << 20), 80, "")])),
        amd.ccob(amd.bundle((amd.entry_id("gfx900"), amd.code_object() + bytes(1 << 20)))),
        amd.kpack({"x#0": {"gfx900": amd.code_object() + bytes(1 << 20)}}),
    ],
    ids=["zstd", "lz4", "group", "ccob", "kpack"],
)
def test_the_unit_limit_is_adjustable(big, tmp_path):
    path = save(tmp_path, hosts.ar({"big": big, "good": SIBLING}))
    assert pick(rows("kernels", path), "member") == ["big", "good"]
    code, kernels, [problem] = report("kernels", path, "--max-unit-bytes", "500000")
    assert (code, pick(kernels, "member"), problem["kind"]) == (3, ["good"], "limit")
    assert "--max-unit-bytes" in problem["message"]


def test_the_input_limit_is_the_larger_of_a_size_and_a_ratio(tmp_path):
    path = save(tmp_path, fatbin(*[entry(padded_cubin(100_000), codec="zstd")] * 10))
    assert len(rows("kernels", path, "--max-input-bytes", "2000000", "--max-ratio", "1")) == 10
    assert len(rows("kernels", path, "--max-input-bytes", "1", "--max-ratio", "1000")) == 10
    tight = ("kernels", path, "--max-input-bytes", "450000", "--max-ratio", "1")
    code, kernels, problems = report(*tight, "--jobs", "1")
    assert (code, set(pick(problems, "kind"))) == (3, {"limit"})
    assert len(kernels) <= 4
    assert report(*tight, "--jobs", "4") == (code, kernels, problems)


def test_each_input_has_a_budget_of_its_own(tmp_path):
    paths = [save(tmp_path, fatbin(entry(padded_cubin(100_000), codec="zstd")), f"{n}.fatbin") for n in range(3)]
    assert len(rows("kernels", *paths, "--max-input-bytes", "150000", "--max-ratio", "1")) == 3


def test_a_zip_bomb_meets_the_input_limit(tmp_path):
    path = save(tmp_path, hosts.zipped({"bomb": cuda.library(80) + bytes(8 << 20), "good": SIBLING}))
    code, kernels, problems = report("kernels", path, "--max-input-bytes", "1000000", "--max-ratio", "10")
    assert (code, pick(kernels, "member"), pick(problems, "member", "kind")) == (3, ["good"], [("bomb", "limit")])


def test_the_depth_limit_is_adjustable(tmp_path):
    assert len(rows("list", save(tmp_path, nested(SIBLING, 4)))) == 1
    path = save(tmp_path, nested(SIBLING, 12))
    code, found, [problem] = report("list", path)
    assert (code, found, problem["kind"]) == (3, [], "limit")
    assert "--max-depth" in problem["message"]
    assert len(rows("list", path, "--max-depth", "20")) == 1


def test_equal_sections_are_read_once(tmp_path):
    _, found, _ = report("list", save(tmp_path, aliased_sections(step=0)))
    assert len(found) == 4000


def test_the_reread_limit_is_adjustable(tmp_path):
    path = save(tmp_path, aliased_records(40))
    code, _, [problem] = report("kernels", path)
    assert (code, problem["kind"]) == (3, "limit")
    assert "--max-reread" in problem["message"]
    assert len(rows("kernels", path, "--max-reread", "100")) == 40


def test_reading_an_object_again_is_not_charged_again():
    limits = gpubin.Limits(max_input_bytes=250_000, max_ratio=1)
    with gpubin.open(fatbin(entry(padded_cubin(100_000), codec="zstd")), limits=limits) as binary:
        [obj] = binary.objects()
        assert [obj.read() for _ in range(5)] == [padded_cubin(100_000)] * 5


def test_the_library_takes_limits():
    with gpubin.open(SIBLING, limits=gpubin.Limits(max_unit_bytes=100)) as binary:
        [obj] = binary.objects()
        with pytest.raises(gpubin.GpubinError):
            obj.read()


def test_honest_data_may_expand_a_thousand_times(tmp_path):
    data = fatbin(entry(padded_cubin(16 << 20), codec="zstd"))
    assert len(data) * 1000 < 16 << 20
    assert pick(rows("kernels", save(tmp_path, data)), "code_bytes") == [16 << 20]


def test_small_bombs_are_listed_without_being_decoded(tmp_path):
    # The wrong hash would be a problem if the walk decoded the whole stream.
    bomb = amd.ccob(stored=zstd_zeros(7 << 17, amd.bundle()), decoded=(7 << 17) + len(amd.bundle()))
    path = save(tmp_path, bomb * 3)
    assert pick(rows("list", path), "target") == ["gfx900"] * 3
    assert pick(report("kernels", path)[2], "kind") == ["damaged"] * 3


def test_a_search_hit_over_a_limit_is_reported(tmp_path):
    path = save(tmp_path, hosts.elf({".rodata": amd.ccob()}))
    code, _, problems = report("kernels", path, "--max-unit-bytes", "100")
    assert (code, pick(problems, "kind")) == (3, ["limit"])


def test_a_depth_that_the_stack_cannot_hold_is_refused():
    with pytest.raises(gpubin.UsageError, match="at most"):
        gpubin.Limits(max_depth=5000)


def doubling_name(levels):
    """f(A<B>, A<A<B>, A<B>>, ...), where each parameter holds the one before it twice."""
    return "_Z1f1AI1BE" + "".join(f"S_IS{n}_S{n}_E" for n in "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:levels])


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's limit on a process's memory")
def test_a_name_that_expands_to_terabytes_stays_mangled(monkeypatch):
    # The allowance belongs to the process, and an earlier test may have spent some.
    monkeypatch.setattr(demangler, "_allowance", demangler._FULL_ALLOWANCE)
    assert gpubin.demangle(doubling_name(35)) == doubling_name(35)
    types = ["A<B>"]
    for _ in range(14):
        types.append(f"A<{types[-1]}, {types[-1]}>")
    assert gpubin.demangle(doubling_name(14)) == f"f({', '.join(types)})"[:16384] + "..."
