"""What the gate notices in a build that got worse, and what `ignore` waives of it."""

import pytest

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.builders.cuda import Function
from tests.support.cli import run
from tests.support.gating import BASELINE, damaged_library, judged, wheel, wheel_name

HOST_ONLY = hosts.elf({".text": b"\xc3"})


def unit(*sms, name="ops", ptx=False, **figures):
    entries = [cuda.entry(cuda.cubin(sm, [Function(name, **{"stack": 0} | figures)]), sm) for sm in sms]
    text = cuda.ptx(body=f".visible .entry {name}() {{ ret; }}")
    return cuda.fatbin(*entries, *[cuda.entry(text, 80, kind=cuda.PTX)] * ptx)


def library(*units):
    return hosts.elf({".nv_fatbin": b"".join(units)})


def reason():
    [row] = [row for row in gpubin.gate().rows if row.test == "baseline"]
    return row.reason


@pytest.mark.parametrize("pythons", [["cp311"], ["cp311", "cp312"]])
def test_an_extension_that_was_built_without_cuda_fails(project, pythons):
    project.configure(f'gpus = ["a100", "h100"]\n{BASELINE}')
    good = {wheel_name(python): wheel(80, 90, ops=library(unit(80, 90))) for python in pythons}
    project.accept(good)
    project.build(good | {wheel_name(): wheel(80, 90, ops=HOST_ONLY)})
    assert judged() == (1, {(wheel_name(), "baseline"): "fail"})
    assert "nothing left for any GPU in ops.so" in " ".join(run("gate").out.split())
    project.configure(f'gpus = ["a100", "h100"]\n{BASELINE}ignore = "ops.so"')
    assert judged() == (0, {})


def test_a_pass_names_what_got_worse(project):
    project.configure(f'gpus = ["a100", "h100"]\n{BASELINE}')
    project.accept({wheel_name(): wheel(80, 90, ops=library(unit(80, 90, ptx=True)))})
    assert "worse" not in run("gate").out
    worse = library(unit(80, ptx=True, stack=64)) + bytes(range(256)) * 9
    project.build({wheel_name(): wheel(80, 90, ops=worse)})
    for form in ("table", "markdown"):
        result = run("gate", "--format", form)
        assert result.code == 0 and "Gate passed, though some things got worse" in result.out
    for words in ("H100 now jit", "sm_90 gone from ops.so", "more stack in 1 kernel (ops)", "the download grew"):
        assert words in reason()
    project.configure(f'{BASELINE}fail-on = "jit"')
    assert judged() == (1, {(wheel_name(), "baseline"): "fail"})


@pytest.mark.parametrize(
    ("ignore", "code"),
    [
        *(
            (glob, 0)
            for glob in ("tuned", "_Z5tuned*", "tuned<int, *", "other,tuned<int, 1>*", "dist/*.whl/demo/ops.so")
        ),
        *((glob, 1) for glob in ("ops", "other<int, *", "other(int,*", "*, 2>*")),
    ],
)
def test_ignore_waives_in_the_baseline_what_it_waives_in_check(project, ignore, code):
    def build(*sms):
        return {
            wheel_name(): wheel(80, 90, ops=library(unit(80, 90), unit(*sms, name="_Z5tunedIiLi1EEvv", stack=sms[0])))
        }

    project.configure(BASELINE)
    project.accept(build(80, 90))
    project.build(build(90))
    assert run("check", wheel_name(), "--gpu", "a100", "--strict", "--ignore", ignore).code == code
    project.configure(f'{BASELINE}fail-on = ["lost-gpu", "stack"]\nignore = "{ignore}"')
    result = gpubin.gate()
    assert result.rows[0].detail.failed == (("lost-gpu", "stack") if code else ())


def test_a_waived_kernel_does_not_excuse_its_neighbour_or_a_compile(project):
    def build(*sms, slow=(80, 90)):
        both = cuda.fatbin(*(cuda.entry(cuda.cubin(sm, [Function("tuned"), Function("plain")]), sm) for sm in sms))
        return {wheel_name(): wheel(80, 90, ops=library(both, unit(*slow, name="tuned2", ptx=True)))}

    project.configure(f'{BASELINE}fail-on = ["lost-gpu", "jit"]\nignore = "tuned*"')
    project.accept(build(80, 90))
    project.build(build(80, 90, slow=[80]))
    assert judged() == (0, {})
    project.build(build(80, slow=[80]))
    assert gpubin.gate().rows[0].detail.failed == ("lost-gpu",)


def test_a_set_and_an_archive_are_waived_by_their_own_names(project):
    def build(sms, member):
        loose = {f"demo/kernels/k.sm_{sm}.cubin": cuda.cubin(sm, [Function("loose")]) for sm in sms}
        others = {"demo/libdemo.so": cuda.library(80, 90), "demo/libextra.a": hosts.ar({"a.o": member})}
        return {wheel_name(): hosts.wheel(loose | others)}

    project.configure(f'gpus = "a100"\n{BASELINE}ignore = ["kernels", "libextra.a"]')
    project.accept(build((80, 90, 100), cuda.library(80)))
    project.build(build((90, 100), damaged_library()))
    assert run("check", wheel_name(), "--gpu", "a100", "--verify", "--ignore", "kernels,libextra.a").code == 0
    assert judged() == (0, {})


@pytest.mark.parametrize("ignore", ["kernels", "dist/*.whl/demo/kernels/*"])
def test_the_files_of_a_waived_set_may_go(project, ignore):
    def build(*sms):
        loose = {f"demo/kernels/k.sm_{sm}.cubin": cuda.cubin(sm, [Function("loose")]) for sm in sms}
        return {wheel_name(): hosts.wheel(loose | {"demo/libdemo.so": cuda.library(80, 90)})}

    project.configure(f'{BASELINE}ignore = "{ignore}"')
    project.accept(build(75, 80, 90))
    project.build(build(80, 90))
    assert judged() == (0, {}) and "worse" not in reason()
