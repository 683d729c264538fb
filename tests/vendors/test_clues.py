"""Skipping names without demangling them never loses a match. The demangler itself is the oracle."""

import itertools
import re
import string

import pycxxfilt
import pytest

from gpubin.vendors.clues import clues_in, may_match
from tests.support import corpus
from tests.support.builders import cuda
from tests.support.cli import pick, rows, save

# Every short code is tried as a type, an operator, an expression, a literal and a special name.
PLACES = """
_Z1f{} _Z1f{}i _Z1fP{}vvE _Z1f{}FvvE _Z1f{}16_ _Z1f{}4_i _Z1f{}4_p _Z1f{}1q _ZN1q{}Ev _ZN{}C1Ev _ZN{}1q1fEv _ZN1q{}_Ev
_ZN1q{}vE_Ev _ZN1q1f{}1qEv _Z1fIL{}1EEvv _Z1fIL{}0EEvv _Z1fIL{}EEvv _Z1fIiEDT{}T_Ev _Z1fIiEDT{}T_fp_Ev
_Z1fIiEDT{}fp_Ev _Z1fIiEDT{}fp_fp_Ev _Z1fIiEDT{}_iEEv _Z{}1q _Z{}1q0_1r _Z{}0_1fv _Z{}h0_h0_1fv _Z{}1q_ _Z{}Li1E
_Z1fIiEDT{}Ev
"""
RARE = [
    "_ZN12_GLOBAL__N_11fEv",
    "_Z1fILf3fabcdefEEvv",
    "_Z1fILd7ff0000000000000EEvv",
    "_Z1fv.part.1",
    "_Z1fDAs",
    "_Z1fDSDRi",
]


def assert_no_match_is_lost(name):
    for word in re.findall(r"[A-Za-z_]+", pycxxfilt.demangle(name)):
        assert may_match(clues_in([f"*{word}*"]), name), (word, name)


def test_every_word_that_the_demangler_writes_is_known():
    codes = [*string.ascii_letters, *map("".join, itertools.product(string.ascii_letters, repeat=2))]
    valid = 0
    for place, code in itertools.product(PLACES.split(), codes):
        try:
            assert_no_match_is_lost(place.format(code))
            valid += 1
        except ValueError:
            continue
    assert valid > 4000
    for name in RARE:
        assert_no_match_is_lost(name)


def test_published_names():
    for name in set(pick(rows("kernels", corpus.fetch("nvjpeg_cu11-11.9.0.86-py3-none-manylinux")), "name")):
        if name.startswith("_Z"):
            assert_no_match_is_lost(name)


NAMES = ["_ZN2at6native7softmaxIfEEvPT_", "_ZN2at6native4gemmIdLb1EEEvPT_", "?gemm@@YAXPEAM@Z", "plain_gemm"]


@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        (["*softmax*"], [0]),
        (["at::native::gemm"], [1]),
        (["*float*"], [0, 2]),
        (["*gemm<doub*true>*"], [1]),
        (["*__cdecl gemm*"], [2]),
        (["*[xyz]<float>*"], [0]),
        (["*soft?ax*", "plain_*"], [0, 3]),
        (["*softmax*gemm*"], []),
    ],
)
def test_globs(globs, expected, tmp_path):
    path = save(tmp_path, cuda.cubin(80, [cuda.Function(name) for name in NAMES]))
    assert pick(rows("kernels", path, *(f"--name={glob}" for glob in globs)), "name") == [NAMES[n] for n in expected]


def test_a_name_without_the_word_is_ruled_out():
    assert [may_match(clues_in(["*softmax<float>*"]), name) for name in NAMES] == [True, False, True, False]
