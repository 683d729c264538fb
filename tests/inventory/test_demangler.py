import sys

import pycxxfilt
import pytest

from gpubin.inventory import demangler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")


def doubling(number, levels):
    steps = "".join(f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:levels])
    return f"_Z6k{number:05}1AIiiE{steps}"


def test_a_flood_gets_few_large_efforts_and_spares_ordinary_names(monkeypatch):
    efforts, ask = [], demangler._ask
    monkeypatch.setattr(demangler, "_allowance", demangler._LARGE.room)
    monkeypatch.setattr(demangler, "_ask", lambda *arguments: efforts.append(arguments[2]) or ask(*arguments))
    assert {demangler.demangle(doubling(i, 31), 100) for i in range(30)} == {""}
    assert efforts.count(demangler._LARGE) == 1
    assert demangler.demangle(doubling(0, 8), 10_000) == pycxxfilt.demangle(doubling(0, 8))[:10_000]


def test_ordinary_names_restore_the_allowance(monkeypatch):
    monkeypatch.setattr(demangler, "_allowance", 0)
    large = doubling(0, 17)
    assert demangler.demangle(large, 100) == ""
    for _ in range(60):
        demangler.demangle("_Z10000" + "k" * 10_000 + "v", 100)
    assert demangler.demangle(large, 100) == pycxxfilt.demangle(large)[:100]
