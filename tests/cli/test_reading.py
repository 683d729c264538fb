"""Formats, filters, ordering and exit codes of the summary, `list` and `kernels`."""

import csv
import io
import json
import subprocess
import sys

import pytest

from tests.support.builders import amd, cuda, hosts
from tests.support.builders.cuda import Function, entry, fatbin
from tests.support.cli import SAMPLES, pick, rows, run, save

MANGLED = "_ZN2ns5scaleIfEEvPT_i"
FUNCTIONS = [Function("small", 8), Function(MANGLED, 200), Function("middle", 32)]
TARGETS = ["sm_80", "sm_90", "sm_90a", "compute_90", "gfx90a:xnack+", "gfx90a:xnack-", "gfx900", "gfx11-generic"]
LIST_FIELDS = {"id", "section", "offset", "kind", "target", "compression", "stored_bytes", "decoded_bytes", "found_by"}
KERNEL_FIELDS = {
    *("object", "kind", "target", "found_by", "name", "registers", "scalar_registers"),
    *("stack_bytes", "shared_bytes", "spills", "param_bytes", "code_bytes"),
}


@pytest.fixture
def library(tmp_path):
    entries = [
        entry(cuda.cubin(80, FUNCTIONS), 80, "zstd"),
        entry(sm=90, codec="lz4"),
        entry(sm=90, suffix="a"),
        entry(sm=90, kind=cuda.PTX),
    ]
    sections = {".nv_fatbin": fatbin(*entries), ".hip_fatbin": amd.ccob(amd.bundle(*TARGETS[4:]))}
    return save(tmp_path, hosts.elf(sections), "libk.so")


@pytest.mark.parametrize(("command", "fields"), [("list", LIST_FIELDS), ("kernels", KERNEL_FIELDS)])
def test_machine_formats_agree(command, fields, library):
    expected = rows(command, library)
    fields = {"file", "member", *fields}
    assert all(fields <= set(row) for row in expected)
    document = json.loads(run(command, library, "--format", "json").out)
    assert (document["schema_version"], document["rows"], document["problems"]) == (1, expected, [])
    table = csv.DictReader(io.StringIO(run(command, library, "--format", "csv").out))
    assert [{field: row[field] for field in fields} for row in table] == [
        {field: "" if row[field] is None else str(row[field]) for field in fields} for row in expected
    ]


def test_markdown_has_a_line_for_each_row(library):
    header, rule, *lines = run("list", library, "--format", "markdown").out.splitlines()
    assert "target" in header.lower() and set(rule) <= set("|-: ")
    assert all(target in line.replace("\\", "") for target, line in zip(TARGETS, lines, strict=True))


def test_json_without_rows_is_still_a_document(tmp_path):
    path = save(tmp_path, b"text")
    assert json.loads(run("list", path, "--format", "json").out)["rows"] == []
    assert run("list", path, "--format", "jsonl").out == ""


def test_tables_demangle_and_machine_formats_do_not(library, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert "ns::scale<float>(float*, int)" in run("kernels", library).out
    for form in ("json", "jsonl", "csv"):
        assert MANGLED in run("kernels", library, "--format", form).out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--target", "sm_90"], ["sm_90"]),
        (["--target", "sm_90*"], ["sm_90", "sm_90a"]),
        (["--target", "sm_80,compute_90"], ["sm_80", "compute_90"]),
        (["--target", "gfx90a"], ["gfx90a:xnack+", "gfx90a:xnack-"]),
        (["--target", "gfx90a:xnack-"], ["gfx90a:xnack-"]),
        (["--target", "gfx*"], TARGETS[4:]),
        (["--kind", "ptx,amdgpu"], TARGETS[3:]),
        (["--kind", "cubin", "--target", "*_90"], ["sm_90"]),
        (["--target", "sm_75"], []),
    ],
    ids=str,
)
def test_filters_keep_the_ids(flags, expected, library):
    ids = dict(pick(rows("list", library), "target", "id"))
    assert len(set(ids.values())) == len(TARGETS)
    wanted = [(target, ids[target]) for target in expected]
    assert pick(rows("list", library, *flags), "target", "id") == wanted
    assert list(dict.fromkeys(pick(rows("kernels", library, *flags), "target", "object"))) == wanted


def test_a_filter_that_matches_nothing_does_not_deny_the_gpu_code(library):
    result = run("list", library, "--target", "sm_75")
    assert result.code == 0
    assert "sm_75" in result.err or "match" in result.err


@pytest.mark.parametrize("pattern", [MANGLED, "_ZN2ns*", "*ns::scale<float>*"])
def test_name_matches_either_spelling(pattern, library):
    assert pick(rows("kernels", library, "--name", pattern), "name") == [MANGLED]


def test_sort_and_top(library):
    registers = pick(rows("kernels", library, "--sort", "registers"), "registers")
    assert registers == [200, 32, 10, 10, 8, 2, 2, 2, 2, None]
    assert pick(rows("kernels", library, "--sort", "registers", "--top", "2"), "name") == [MANGLED, "middle"]
    assert len(rows("kernels", library, "--top", "3")) == 3
    assert rows("kernels", library, "--top", "0") == rows("kernels", library)
    names = pick(rows("kernels", library, "--sort", "name"), "name")
    assert names == sorted(names)


def test_optional_fields_come_only_on_request(library):
    assert not any("params" in row for row in rows("kernels", library))
    assert not any("sha256" in row for row in rows("list", library))


@pytest.mark.parametrize("command", [["list", "--sha256"], ["kernels", "--params"]])
def test_the_order_does_not_depend_on_jobs(command, tmp_path):
    # Large objects come first, so that later ones finish before them.
    sizes = [4 << 20, 16, 1 << 20, 16] * 5
    entries = [entry(cuda.cubin(80, [Function(f"k{n}", code=bytes(s))]), codec="zstd") for n, s in enumerate(sizes)]
    wheel = save(tmp_path, hosts.wheel({"a.so": fatbin(*entries), "b.so": cuda.library(90), "c.co": amd.ccob()}))
    expected = rows(*command, wheel, SAMPLES, "--jobs", "1")
    assert len(expected) > 100
    for jobs in (2, 8):
        assert rows(*command, wheel, SAMPLES, "--jobs", jobs) == expected


def test_the_summary_names_vendors_targets_and_share(library):
    result = run(library)
    assert (result.code, result.err) == (0, "")
    for text in ("CUDA", "ROCm", "sm_80", "sm_90a", "compute_90", "gfx11-generic", "kernel", "%"):
        assert text.lower() in result.out.lower()


def test_the_summary_of_a_large_wheel_fits_one_screen(tmp_path):
    members = {f"demo/lib{n}.so": cuda.library(75, 80, 90) for n in range(200)}
    result = run(save(tmp_path, hosts.wheel(members)))
    assert result.code == 0
    assert "600" in result.out
    assert len(result.out.splitlines()) <= 30


@pytest.mark.parametrize("command", [[], ["list"], ["kernels"], ["extract"]])
def test_help_has_an_example(command):
    result = run(*command, "--help")
    assert result.code == 0
    assert " ".join(["gpubin", *command]) in result.out.lower().partition("example")[2]


@pytest.mark.parametrize(
    "flags",
    [
        ["list", "--format", "xml"],
        ["list", "--kind", "cubins"],
        ["list", "--jobs", "-1"],
        ["list", "--max-unit-bytes", "lots"],
        ["kernels", "--sort", "colour"],
        ["kernels", "--top", "-1"],
        ["extract"],
    ],
    ids=" ".join,
)
def test_bad_usage_is_exit_2(flags, library):
    result = run(*flags, library)
    assert (result.code, result.out) == (2, "")
    assert result.err


@pytest.mark.parametrize("command", [[], ["list"], ["kernels"]])
def test_a_missing_input_is_exit_2(command, tmp_path):
    result = run(*command, tmp_path / "absent.so")
    assert result.code == 2
    assert "absent.so" in result.err


def test_a_huge_top_means_all(tmp_path):
    assert len(rows("kernels", save(tmp_path, cuda.library(80, 90)), "--top", "9" * 30)) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize(("closed", "data"), [(">&-", cuda.cubin()), ("2>&-", b"no code")], ids=["stdout", "stderr"])
def test_a_closed_standard_stream(closed, data, tmp_path):
    command = ["sh", "-c", f'"$0" -m gpubin list "$1" {closed}', sys.executable, save(tmp_path, data)]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
