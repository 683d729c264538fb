import random

import pytest

import gpubin
from gpubin.io.span import Span
from gpubin.model import Detail, Location
from gpubin.vendors.nvidia import ptx


def shared_bytes(functions):
    """Each function is (keyword, name, bytes of its own, what it names). The module has 4 bytes in `s`."""
    text = ".version 8.0\n.target sm_80\n.shared .b8 s[4];\n"
    for keyword, name, size, callees in functions:
        own = f".shared .b8 own[{size}];" if size else ""
        text += f".{keyword} {name}()\n{{{own}{''.join(f'call {each};' for each in callees)}}}\n"
    span = Span.of(text.encode(), Location(""))
    return {k.name: k.shared_bytes for k in ptx.read(span, Detail(functions=True), gpubin.Limits().meter(span)).kernels}


@pytest.mark.parametrize("seed", range(100))
def test_graphs_with_cycles_agree_with_brute_force(seed):
    rng = random.Random(seed)
    names = [f"f{i}" for i in range(rng.randint(2, 14))]
    sizes = {name: rng.choice([0, 8 << i]) for i, name in enumerate(names)} | {"s": 4}
    calls = {name: rng.sample(list(sizes), rng.randint(0, 3)) for name in names}
    found = shared_bytes([("func", name, sizes[name], calls[name]) for name in names])
    for name in names:
        reached = {name}
        for _ in sizes:
            reached |= {callee for each in reached for callee in calls.get(each, ())}
        assert found[name] == sum(sizes[each] for each in reached)


@pytest.mark.parametrize("own", [0, 1])
def test_kernels_that_share_a_dispatcher_are_within_the_limit(own):
    leaves = [("func", f"f{i}", own, ["s"]) for i in range(2000)]
    kernels = [("entry", f"k{i}", 0, ["op"]) for i in range(2000)]
    found = shared_bytes([*leaves, ("func", "op", 0, [leaf[1] for leaf in leaves]), *kernels])
    assert {found[kernel[1]] for kernel in kernels} == {4 + 2000 * own}


def test_a_long_chain_of_calls_is_within_the_limit():
    chain = [("func", f"f{i}", 0, [f"f{i + 1}" if i < 4999 else "s"]) for i in range(5000)]
    assert set(shared_bytes(chain).values()) == {4}
