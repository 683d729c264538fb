import sys

import pycxxfilt
import pytest

from gpubin.inventory import demangler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")


def demangle(name, longest):
    return demangler.demangle_all([name], longest)[0]


def doubling(number, levels):
    steps = "".join(f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:levels])
    return f"_Z6k{number:05}1AIiiE{steps}"


def test_a_flood_gets_few_large_efforts_and_spares_ordinary_names(monkeypatch):
    efforts, ask = [], demangler._ask
    monkeypatch.setattr(demangler, "_allowance", demangler._LARGE.room)
    monkeypatch.setattr(demangler, "_ask", lambda *arguments: efforts.append(arguments[2]) or ask(*arguments))
    assert {demangle(doubling(i, 31), 100) for i in range(30)} == {""}
    assert efforts.count(demangler._LARGE) == 1
    assert demangle(doubling(0, 8), 10_000) == pycxxfilt.demangle(doubling(0, 8))[:10_000]


def test_ordinary_names_restore_the_allowance(monkeypatch):
    monkeypatch.setattr(demangler, "_allowance", 0)
    large = doubling(0, 17)
    assert demangle(large, 100) == ""
    for _ in range(60):
        demangle("_Z10000" + "k" * 10_000 + "v", 100)
    assert demangle(large, 100) == pycxxfilt.demangle(large)[:100]


@pytest.mark.parametrize("odd", [[], ["_Z1\nv", "_Znonsense"], [doubling(9, 31)]])
def test_names_that_go_together_get_what_each_would_alone(odd):
    ordinary = [doubling(number, 8) for number in range(4)]
    spelled = [pycxxfilt.demangle(name)[:5000] for name in ordinary]
    found = demangler.demangle_all([*ordinary[:2], *odd, *ordinary[2:]], 5000)
    assert found == [*spelled[:2], *[""] * len(odd), *spelled[2:]]


def test_ordinary_names_share_one_call(monkeypatch):
    calls, ask = [], demangler._ask
    monkeypatch.setattr(demangler, "_ask", lambda *arguments: calls.append(arguments) or ask(*arguments))
    # Together they need many times the memory that one name may have.
    assert all(demangler.demangle_all([doubling(number, 9) for number in range(400)], 16_000))
    assert len(calls) == 1
