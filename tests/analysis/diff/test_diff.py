"""`diff`: what pairs with what, what it prints, and published releases."""

import pytest

from gpubin.analysis.diff.pairing import pair_names
from tests.support import corpus
from tests.support.builders import cuda, hosts, raw
from tests.support.builders.cuda import Function
from tests.support.cli import SAMPLES, pick, rows, run, save
from tests.support.diffing import KERNEL_RULES, changes, compared, fatbins, pair


@pytest.mark.parametrize(
    "path", [path for path in sorted(SAMPLES.glob("*/*")) if path.suffix not in (".cu", ".hip", ".h")], ids=str
)
def test_a_file_equals_itself(path):
    assert compared(path, path)["rows"] == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lib/libfoo.so.1", "lib/libfoo.so.2.0.1"),
        ("lib/libfoo.so", "lib/libfoo.so.12"),
        ("p.libs/libfoo-1a2b3c4d.so.1.2", "p.libs/libfoo-99887766.so.1.3"),
        ("p.libs/libfoo-r0-1a2b3c4d.3.21.so", "p.libs/libfoo-r0-ffeeddcc.3.23.so"),
        ("p/libfoo.so.1", "p.libs/libfoo-1a2b3c4d.so.1"),
        ("p/libfoo-1.2.so", "p/libfoo-1.10.so"),
        ("bin/nvjpeg64_11.dll", "bin/x86_64/nvjpeg64_13.dll"),
        (f"p.libs/foo-{'a1' * 16}.dll", f"p.libs/foo-{'b2' * 16}.dll"),
        ("p/_C.cpython-311-x86_64-linux-gnu.so", "p/_C.cpython-313t-aarch64-linux-gnu.so"),
        ("p/_C.cp311-win_amd64.pyd", "p/_C.cp312-win_amd64.pyd"),
        ("p/_C.abi3.so", "p/_C.cpython-312-x86_64-linux-gnu.so"),
        ("jax_rocm7_plugin/_linalg.so", "jax_rocm10_plugin/_linalg.so"),
    ],
)
def test_renamed_libraries_pair(tmp_path, old, new):
    sides = (hosts.wheel({name: cuda.library(80), "p/other.so": cuda.library(90)}) for name in (old, new))
    result = compared(*pair(tmp_path, *sides))
    assert set(pick(result["rows"], "change")) <= {"size-changed"} and result["kernels"]["identical"] == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [("k.sm_80.cubin", "k.sm_90.cubin"), ("k_gfx90a.co", "k_gfx942.co"), ("libfoo.so", "libbar.so")],
)
def test_different_libraries_do_not_pair(old, new):
    assert set(pair_names([old, "same"], [new, "same"])) == {("same", "same"), (old, None), (None, new)}


def _release(folder, version, changed=None):
    for python in ("311", "312"):
        for machine in ("x86_64", "aarch64"):
            data = changed if changed and (python, machine) == ("312", "x86_64") else USUAL
            members = {f"p/_C.cpython-{python}-{machine}-linux-gnu.so": data, "p/libother.so": cuda.library(90)}
            save(folder, hosts.wheel(members), f"p-{version}-cp{python}-cp{python}-manylinux_2_28_{machine}.whl")
    return folder


def _built(registers, *targets):
    entries = (cuda.entry(cuda.cubin(sm, [Function("scan", registers)]), sm) for sm in targets)
    return hosts.elf({".nv_fatbin": cuda.fatbin(*entries)})


USUAL = _built(32, 80, 90)


@pytest.mark.parametrize(("changed", "rule"), [(_built(64, 80, 90), "registers"), (_built(32, 90), "lost-gpu")])
def test_each_wheel_of_a_release_is_compared_with_its_counterpart(changed, rule, tmp_path):
    old, same = _release(tmp_path / "old", "1.0"), _release(tmp_path / "same", "1.1")
    result = compared(old, same)
    assert set(pick(result["rows"], "change")) <= {"size-changed"} and result["kernels"]["identical"] == 12
    assert run("diff", old, _release(tmp_path / "new", "1.1", changed), "--fail-on", rule)[0] == 1


def test_kernels_are_multisets_in_any_order(tmp_path):
    small, large, other = Function("k", 10), Function("k", 90), Function("other")
    old = fatbins([small, other], [large], [small])
    result = compared(*pair(tmp_path, old, fatbins([large], [small], [other, small])), "--fail-on", KERNEL_RULES)
    assert (result["code"], result["kernels"]["identical"]) == (0, 4)
    result = compared(*pair(tmp_path, old, fatbins([large], [other, small])))
    assert result["kernels"] == {"added": 0, "removed": 1, "changed": 0, "identical": 3}
    assert changes(result, "kernel-removed")[0]["old"]["registers"] == 10


def test_identical_needs_equal_code_and_resources(tmp_path):
    old = fatbins([Function("code"), Function("registers"), Function("same")])
    new = fatbins([Function("code", code=b"\1" * 16), Function("registers", 9), Function("same")])
    result = compared(*pair(tmp_path, old, new), "--fail-on", KERNEL_RULES)
    assert result["code"] == 0
    fields = {row["name"]: list(row["new"]) for row in changes(result, "kernel-changed")}
    assert fields == {"code": ["code_hash"], "registers": ["registers"]}


def test_the_worst_regression_comes_first(tmp_path):
    worse = {
        "much_stack": {"stack": 800},
        "little_stack": {"stack": 8},
        "registers": {"registers": 200},
        "shared": {"shared": 40000},
        "code": {"code": bytes(9600)},
        "better": {"registers": 4},
    }
    old = fatbins([Function(name, stack=0) for name in sorted(worse)])
    new = fatbins([Function(name, stack=0)._replace(**worse[name]) for name in sorted(worse)])
    paths = pair(tmp_path, old, new)
    assert pick(changes(compared(*paths), "kernel-changed"), "name") == list(worse)
    lines = run("diff", *paths, "--top", 1, "--fail-on", "shared").out.splitlines()
    assert [line.split()[0] for line in lines[:6]] == ["Size", "Targets", "GPUs", "Driver", "Kernels", "Worse"]
    assert lines[-2].endswith("shared") and "5 more kernels" in lines[-1]


def test_only_new_stack_fails(tmp_path):
    old = fatbins([Function("had", stack=64)])
    assert run("diff", *pair(tmp_path, old, fatbins([Function("had", 11, stack=64)])), "--fail-on=stack").code == 0
    paths = pair(tmp_path, old, old + fatbins([Function("fresh", stack=8, shared=0)]))
    result = compared(*paths, "--fail-on", KERNEL_RULES)
    assert result["failed"] == ["stack"]
    assert changes(result, "kernel-added")[0]["new"]["shared_bytes"] == 0


def test_one_library_losing_a_gpu_is_not_hidden_by_another(tmp_path):
    sides = (hosts.wheel({"a.so": cuda.library(*sms), "b.so": cuda.library(90)}) for sms in ((80, 90), (90,)))
    result = compared(*pair(tmp_path, *sides), "--fail-on", "lost-gpu")
    assert result["code"] == 1 and "8.0" in pick(changes(result, "gpu-lost"), "target")


@pytest.mark.parametrize(
    ("rule", "code"),
    [("size", 1), ("size:+2%", 0), ("size:+1.9%", 1), ("size:+200", 0), ("size:+199B", 1), ("size:+5MB", 0)],
)
def test_size_rules(tmp_path, rule, code):
    library = cuda.library(80)
    paths = pair(tmp_path, library.ljust(10_000, b"\0"), library.ljust(10_200, b"\0"))
    assert run("diff", *paths, "--fail-on", rule).code == code
    assert run("diff", *paths[::-1], "--fail-on", rule).code == 0


def test_between_wheels_the_download_counts(tmp_path):
    sides = (hosts.wheel({"a.so": cuda.library(80), "data": data}) for data in (bytes(90_000), raw.noise(9000)))
    paths = pair(tmp_path, *sides)
    assert [run("diff", *each, "--fail-on", "size:+2%").code for each in (paths, paths[::-1])] == [1, 0]


@pytest.mark.parametrize("rule", ["spill", "stack:+2%", "size:", "size:-2%", "size:much"])
def test_a_mistyped_rule_is_a_usage_error(tmp_path, rule):
    assert run("diff", *pair(tmp_path, cuda.library(80), cuda.library(80)), "--fail-on", rule).code == 2


def test_nothing_is_missing_from_a_side_that_was_not_read_in_full(tmp_path):
    whole = fatbins([Function("a")]) + fatbins([Function("b")], sm=90)
    result = compared(*pair(tmp_path, whole, whole[:-300]))
    assert result["code"] == 3 and result["problems"]
    assert not [row for row in result["rows"] if row["change"].endswith(("removed", "lost"))]


def test_markdown_keeps_names_as_text(tmp_path):
    name = "a|b<img>`x`"
    out = run(
        "diff", *pair(tmp_path, fatbins([Function(name)]), fatbins([Function(name, 20)])), "--format=markdown"
    ).out
    assert "- **Kernels:** 0 added, 0 removed, 1 changed, 0 identical" in out
    row = out.splitlines()[-1]
    assert "registers 10 → 20" in row and row.replace("\\|", "").count("|") == 4
    assert "<img>" not in row.replace("\\<", "")


def test_a_renamed_rocm_plugin_keeps_its_kernels():
    old, new = corpus.fetch("jax_rocm7_plugin"), corpus.fetch("jax_rocm10_plugin")
    counts = compared(old, new)["kernels"]
    assert counts["added"] == counts["removed"] == 0
    assert counts["changed"] + counts["identical"] == len(rows("kernels", new))


@pytest.mark.large
def test_curand_releases():
    old, new = corpus.fetch("curand_cu12-10.3.9.90"), corpus.fetch("curand_cu12-10.3.10.19")
    result = compared(old, new)
    assert set(pick(changes(result, "target-added"), "target")) == {"sm_103", "sm_121", "compute_121"}
    assert pick(changes(result, "ptx-version-changed"), "old", "new") == [("8.7", "8.8")]
    download = changes(result, "size-changed")[0]
    assert round((download["new"] - download["old"]) / 1e6, 1) == 4.7
    names = set(pick(rows("kernels", new, "--target", "sm_90", "--kind", "cubin"), "name"))
    changed = {row["name"] for row in changes(result, "kernel-changed") if row["target"] == "sm_90"}
    assert (len(names), len(names - changed)) == (281, 271)
    assert result["kernels"]["added"] == result["kernels"]["removed"] == 0


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_damage_is_said_beside_the_headlines(tmp_path, form):
    whole = fatbins([Function("a")], [Function("b")])
    result = run("diff", *pair(tmp_path, whole, whole[:-40]), "--format", form)
    assert result.code == 3 and "could not be read in full" in result.out.split("Size")[0]


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_kernel_is_shown_with_its_library_when_several_changed(tmp_path, form):
    old = hosts.wheel({"p/one.fatbin": fatbins([Function("a")]), "p/two.fatbin": fatbins([Function("a")])})
    new = hosts.wheel(
        {
            "p/one.fatbin": fatbins([Function("a"), Function("first")]),
            "p/two.fatbin": fatbins([Function("a"), Function("second")]),
        }
    )
    lines = run("diff", *pair(tmp_path, old, new), "--format", form).out.splitlines()
    for library, kernel in ("one.fatbin", "first"), ("two.fatbin", "second"):
        assert any(library in line and kernel in line for line in lines)


def test_a_gpu_lost_by_one_library_names_it(tmp_path):
    def wheel(sm):
        return hosts.wheel({"p/a.so": cuda.library(90), "p/b.so": cuda.library(75), "p/c.so": cuda.library(sm)})

    shown = " ".join(run("diff", *pair(tmp_path, wheel(90), wheel(75))).out.split())
    assert "H100 (9.0: native -> none in c.so)" in shown


def test_a_floor_that_becomes_unknown_is_not_called_unchanged():
    # No driver floor is published for the groups that --concat makes.
    old, new = SAMPLES / "cuda/mode_size.fatbin", SAMPLES / "cuda/concat_size.fatbin"
    result = compared(old, new, "--fail-on", "driver")
    [row] = [row for row in changes(result, "driver-changed") if "A100" in row["name"]]
    assert (row["old"], row["new"], result["code"]) == (580, None, 0)
    assert "580 -> unknown on A100" in run("diff", old, new).out
