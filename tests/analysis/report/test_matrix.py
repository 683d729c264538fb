"""The table of verdicts, and what a click on one explains."""

import pytest

from tests.analysis.report.pages import lines, verdict, written
from tests.support.builders import cuda, hosts, linking
from tests.support.checking import code
from tests.support.cli import run

SYCL_SECTION = "__CLANG_OFFLOAD_BUNDLE__sycl-spir64"


def test_matrix_gives_verdicts_and_reasons(page):
    a100 = page.each("#matrix thead th", "e.firstChild?.textContent ?? ''").index("A100") + 1
    cells = page.texts(f"#matrix tbody td:nth-child({a100})")
    assert dict(zip(page.texts("#matrix tbody th"), cells, strict=True)) == {
        "All libraries": "partial",
        "demo 1.0": "fails",
        "demo/libsmall.so": "none",
        "demo/libmain.so": "native",
    }
    page.click(f"#matrix td:nth-child({a100}) .none")
    (reason,) = page.texts("#reason")
    assert "demo/libsmall.so on A100: does not load" in reason
    assert "sm_80" in reason


def test_all_libraries_names_the_culprit_the_cause_and_the_fix_as_check_does(page, demo):
    page.click(verdict("A100"))
    assert page.texts("#reason h3") == ["A100 (8.0): partial, 1 of 2 libraries will not load"]
    assert page.texts("#reason .culprit b") == ["demo/libsmall.so"]
    told = dict(lines(page, "#reason"))
    assert told["why"].startswith("nothing fits 8.0: sm_100 ")
    assert (told["has"], told["affects"], told["flags"]) == ("sm_100", "tiny", "-gencode arch=compute_80,code=sm_80")
    assert "driver" not in page.texts("#reason")[0]
    printed = " ".join(run("check", demo.with_name("demo.whl"), "--gpu", "a100").out.split())
    for label in ("why", "error", "to run", "to fix"):
        assert f"{label}: {told[label]}" in printed


@pytest.mark.parametrize("clipboard", ["{writeText: async text => (window.copied = text)}", "undefined"])
def test_the_fix_can_be_copied(page, clipboard):
    page.evaluate(f"void Object.defineProperty(navigator, 'clipboard', {{value: {clipboard}}})")
    page.evaluate("addEventListener('copy', () => (window.copied = String(getSelection())))")
    page.click(verdict("A100"))
    # "To run" and "to fix" are words, and there is no command.
    page.click("#reason .copy")
    assert page.evaluate("window.copied") == "-gencode arch=compute_80,code=sm_80"
    assert page.texts("#reason .copy") == ["Copied"]


def test_libraries_with_the_same_trouble_are_one_click_away(page):
    page.click(verdict("T4"))
    assert page.texts("#reason .culprit b, #reason .link") == ["demo/libmain.so", "demo/libsmall.so"]
    page.click("#reason .link")
    assert page.texts("#reason h3") == ["demo/libsmall.so on T4: does not load"]


def test_only_relocatable_ptx_is_said_not_to_count(browser, tmp_path):
    machine_code, ptx = cuda.entry(sm=80), cuda.entry(sm=80, kind=cuda.PTX)
    members = {
        "libplain.so": {".nv_fatbin": cuda.fatbin(machine_code, ptx)},
        "libkind.so": {".nv_fatbin": cuda.fatbin(machine_code, cuda.entry(sm=80, kind=cuda.RELOCATABLE_PTX))},
        "libsection.so": {
            ".nv_fatbin": cuda.fatbin(machine_code),
            "__nv_relfatbin": cuda.fatbin(ptx) + cuda.fatbin(machine_code),
        },
        "unlinked.o": {"__nv_relfatbin": cuda.fatbin(ptx)},
    }
    browser.open(written(tmp_path, hosts.wheel({name: hosts.elf(each) for name, each in members.items()})))
    for name in ("libkind.so", "libsection.so"):
        browser.click(verdict("H100", name))
        assert dict(lines(browser, "#reason"))["PTX"].startswith("compute_80 does not count, because it is relocatable")
    for gpu, name in (("T4", "libplain.so"), ("A100", "libkind.so")):
        browser.click(verdict(gpu, name))
        assert "relocatable" not in browser.texts("#reason")[0]
    assert browser.texts("#not-judged p") == [
        "Not judged: 1 file with only code that awaits a device link: unlinked.o."
    ]


def test_a_command_names_the_input_without_its_folder(browser, tmp_path):
    data = hosts.elf({".nv_fatbin": cuda.fatbin(cuda.entry(sm=80, kind=cuda.PTX))})
    path = written(tmp_path, data, "lib x.so")
    browser.open(path)
    browser.click(verdict("H100", "lib x.so"))
    assert browser.texts("#reason code")[0] == "gpubin precompile 'lib x.so' --for 9.0 -o precompiled/"
    assert str(tmp_path) not in path.read_text()


def test_an_alternative_build_is_not_blamed_and_the_choice_is_called_an_assumption(browser, tmp_path):
    members = {
        f"demo/libdemo_cuda{toolkit}.so": linking.elf(
            {".nv_fatbin": cuda.fatbin(*(code(sm, toolkit=toolkit) for sm in sms))}, f"libcudart.so.{toolkit // 10}"
        )
        for toolkit, sms in ((118, [80]), (128, [80, 100]))
    }
    browser.open(written(tmp_path, hosts.wheel(members)))
    assert browser.each('[data-gpu="B200"].aside', "e.dataset.library") == ["demo/libdemo_cuda118.so"]
    assert browser.each(".qualified", "e.dataset.gpu") == ["B200", "B300"] * 2
    browser.click(verdict("B200"))
    assert browser.texts("#reason h3")[0].endswith("if its runtime is CUDA 12.8 (none with CUDA 11.8)")
    assert browser.texts("#reason .culprit") == []
    assert browser.texts(".assumption") == [
        "This assumes that the package opens demo/libdemo_cuda128.so, since none of its 2 builds loads better."
        " If it opens another, the verdict is none for libdemo_cuda118.so."
    ]
    browser.click(".assumption .link")
    assert "provided that its package opens libdemo_cuda128.so" in dict(lines(browser, "#reason"))["why"]


def test_libraries_with_no_verdict_are_named(browser, tmp_path):
    members = {"libcuda.so": cuda.library(80), "libxpu.so": hosts.elf({SYCL_SECTION: b"\x03\x02\x23\x07" + bytes(60)})}
    members["libhost.so"] = hosts.elf({".nv_fatbin": cuda.fatbin(cuda.entry(cuda.cubin(80, []), 80))})
    browser.open(written(tmp_path, hosts.wheel(members)))
    assert browser.texts("#not-judged p") == [
        "Not judged: 1 library with only sycl code for spir64: libxpu.so.",
        "Not judged: 1 library with only empty containers: libhost.so.",
    ]
