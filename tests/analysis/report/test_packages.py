"""The packages and causes that lead the page, against what `check` says of each GPU."""

import shlex

import pytest

import gpubin
from gpubin.analysis.check.passes import judge
from gpubin.analysis.report.verdicts import verdicts
from gpubin.loading.gpus import resolve
from tests.analysis.report.pages import lines, verdict, written
from tests.support import stored
from tests.support.browser import SMALL_PHONE
from tests.support.builders import cuda
from tests.support.checking import code, ptx, tree
from tests.support.cli import run
from tests.support.environments import NVIDIA, SITE, package, shared


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """`lost` cannot find a library, `old` has PTX from 7.5 on, and `new` has code for 9.0 alone."""
    folder = tree(tmp_path_factory.mktemp("packages") / "env", {"pyvenv.cfg": b""})
    for name, files in {
        "lost": {"lost/liblost.so": shared(takes={"libdep.so.1": []}, gpu=NVIDIA)},
        "dep": {"dep/libdep.so.1": shared("libdep.so.1")},
        "old": {"old/libold.so": shared(gpu=(".nv_fatbin", cuda.fatbin(code(75), ptx(75))))},
        "new": {"new/libnew.so": shared(gpu=(".nv_fatbin", cuda.fatbin(code(90))))},
    }.items():
        tree(folder / SITE, package(name, files))
    gpubin.report(folder, folder.with_name("report.html"))
    return folder


def test_the_packages_and_the_widest_cause_are_on_the_first_screen(browser, prefix):
    browser.open(prefix.with_name("report.html"))
    shown = browser.each('[data-gpu="A100"]', "e.offsetParent && [e.dataset.package, e.textContent]")
    assert dict(filter(None, shown)) == {"": "partial", "lost 1.0": "fails", "old 1.0": "works", "new 1.0": "fails"}
    assert browser.texts("#causes .culprit b")[:2] == ["lost", "lost, on RTX 5090"]
    assert browser.in_sight("#causes > :first-child") == [True]
    [finding] = gpubin.check(prefix, "h100").findings
    told = dict(lines(browser, "#causes > :first-child"))
    assert (told["why"], told["run"]) == (finding.reason, finding.command.replace(str(prefix), "$VIRTUAL_ENV"))
    assert str(prefix.parent) not in prefix.with_name("report.html").read_text()


def test_each_gpu_and_package_has_the_words_of_check(browser, prefix):
    browser.open(prefix.with_name("report.html"))
    for gpu in ("T4", "RTX 5090"):
        browser.click(verdict(gpu))
        printed = run("check", prefix, f"--gpu={gpu}").out.replace(str(prefix), "$VIRTUAL_ENV")
        printed = " ".join(printed.split())
        assert printed.startswith(browser.texts("#reason h3")[0])
        told = [f"{label}: {text}" for label, text in lines(browser, "#reason")]
        assert [line for line in told if line not in printed] == []
        assert len(told) == sum(map(printed.count, ("why:", "you see:", "to mend:", "run:", "to find:")))
    browser.click(verdict("RTX 5090", package="new 1.0"))
    assert browser.texts("#reason h3, #reason .culprit b") == ["new 1.0 on RTX 5090: fails", "new"]
    assert shlex.split(browser.texts("#reason code")[0])[:5] == ["gpubin", "find", "new", "--gpu", "RTX 5090"]


def test_libraries_unfold_and_a_command_works_in_the_activated_environment(browser, prefix):
    browser.open(prefix.with_name("report.html"), SMALL_PHONE)
    browser.click("#unfold")
    browser.click(verdict("H100", f"{SITE}/old/libold.so"))
    command = f'gpubin precompile "$VIRTUAL_ENV/{SITE}/old/libold.so" --for 9.0 --in-place'
    assert browser.each("#reason .copy", "e.previousSibling.textContent")[0] == command
    assert browser.evaluate("document.documentElement.scrollWidth") <= SMALL_PHONE[0]


@pytest.mark.parametrize("name", ["other-torch", "overwritten", "onnxruntime-torch"])
def test_a_real_environment_is_told_as_check_tells_each_gpu_alone(name):
    records, gpus = stored.records(name), resolve("p100,v100,a100")
    columns = verdicts(records, judge(records, gpus), gpus, lambda place: place.name)["gpus"]
    for gpu, column in zip(gpus, columns, strict=True):
        alone = stored.judged(name, gpu.name)
        assert column["verdict"] == alone.gpus[0].verdict
        assert [(one["name"], one["verdict"]) for one in column["packages"]] == [
            (one.package, one.status) for one in alone.packages
        ]
        told = [{line.label: line.text for line in cause["lines"]} for cause in column["causes"]]
        assert [(one["why"], one.get("to mend"), one.get("to find")) for one in told] == [
            (one.reason, one.advice, one.find) for one in alone.findings
        ]


def test_a_library_that_only_compiles_at_run_time_has_verdicts(browser, tmp_path):
    browser.open(written(tmp_path, shared(takes={"libnvrtc.so.12": ["nvrtcGetCUBIN"]}), "libjit.so"))
    assert browser.texts(f"{verdict('H100')}, {verdict('MI300X')}") == ["jit", "none"]


def test_the_cause_that_stops_most_gpus_leads_and_then_that_of_the_newest():
    records, gpus = stored.records("torch-cuda13"), resolve("mi300x,mi355x,v100,t4")
    causes = verdicts(records, judge(records, gpus), gpus, lambda place: place.name)["causes"]
    assert [cause["title"].partition(", on ")[2] for cause in causes] == ["mi300x, mi355x", "t4", "v100", "v100"]


def test_a_package_in_two_environments_has_a_row_for_each(browser, tmp_path):
    for name, sm in (("one", 80), ("two", 90)):
        folder = tree(tmp_path / "both" / name, {"pyvenv.cfg": b""})
        tree(folder / SITE, package("k", {"k/libk.so": shared(gpu=(".nv_fatbin", cuda.fatbin(code(sm))))}))
    gpubin.report(tmp_path / "both", tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    assert browser.texts(", ".join(verdict("A100", package=f"k 1.0 in {name}") for name in ("one", "two"))) == [
        "works",
        "fails",
    ]
    browser.click(verdict("A100", package="k 1.0 in one"))
    assert browser.texts("#reason .culprit") == []
    browser.click(verdict("A100", package="k 1.0 in two"))
    assert "sm_90 runs only on 9" in dict(lines(browser, "#reason"))["why"]
