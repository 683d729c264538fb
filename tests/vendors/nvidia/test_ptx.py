"""PTX text, as compilers write it and as people save it."""

import codecs

import pytest

from tests.support.builders import cuda
from tests.support.cli import SAMPLES, pick, report, rows, save

SAVED = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "utf-8 mark": lambda text: codecs.BOM_UTF8 + text,
    "utf-16 le": lambda text: codecs.BOM_UTF16_LE + text.decode().encode("utf-16-le"),
    "utf-16 be": lambda text: codecs.BOM_UTF16_BE + text.decode().encode("utf-16-be"),
    "no final newline": bytes.rstrip,
    "final comment": lambda text: text + b"// .entry ghost() {",
    "leading comments": lambda text: b"\n\n/* .version 1.0\n.target sm_10 */\n// caf\xe9\n" + text,
    "long licence": lambda text: b"// All rights reserved, at some length.\n" * 2000 + text,
    "nul at the end": lambda text: text + b"\0\0\0",
    "wide spacing": lambda text: text.replace(b" .", b" \t\n .").replace(b"(\n", b" \n(").replace(b",\n", b"\n,"),
    "comments between tokens": lambda text: text.replace(b".entry ", b".entry/* ( */ ").replace(b".reg ", b".reg /**/"),
}


@pytest.fixture
def kernels(tmp_path):
    return lambda body, *flags: rows("kernels", save(tmp_path, cuda.ptx("sm_90", body)), "--params", *flags)


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_reads_as_the_clean_one(form, tmp_path):
    # The compiler's own line comments go, because some forms add line breaks.
    lines = (SAMPLES / "cuda/k.ptx").read_bytes().splitlines()
    clean = b"".join(line.partition(b"//")[0] + b"\n" for line in lines)
    expected = rows("kernels", save(tmp_path, clean), "--params", "--functions")
    assert sum(pick(expected, "is_kernel")) == 14
    assert rows("kernels", save(tmp_path, SAVED[form](clean)), "--params", "--functions") == expected


@pytest.mark.parametrize(
    ("directive", "target"),
    [("sm_90a", "compute_90a"), ("sm_100f, debug", "compute_100f"), ("sm_52, texmode_independent", "compute_52")],
)
def test_target(directive, target, tmp_path):
    assert pick(rows("list", save(tmp_path, cuda.ptx(directive))), "target", "version") == [(target, "8.8")]


@pytest.mark.parametrize(
    ("declarations", "layout"),
    [
        ("", []),
        (".u8 a|.u16 b|.f32 c|.f64 d|.s8 e", [(0, 1), (2, 2), (4, 4), (8, 8), (16, 1)]),
        (".u8 a|.align 16 .b8 b[24]|.u32 c", [(0, 1), (16, 24), (40, 4)]),
        (".u8 a|.b32 b[3]|.f16 c|.b128 d", [(0, 1), (4, 12), (16, 2), (32, 16)]),
        (".u32 a|.u64 .ptr .global .align 1 b", [(0, 4), (8, 8)]),  # this alignment is the pointee's
        (".u32 a|.u64 .ptr.global.align 128 b", [(0, 4), (8, 8)]),
        (".align 0x8 .b8 a[0x10]|.u8 b", [(0, 16), (16, 1)]),
    ],
)
def test_parameter_layout(declarations, layout, kernels):
    params = ",".join(f".param {item}" for item in declarations.split("|") if item)
    [kernel] = kernels(f".entry k({params}){{ret;}}")
    assert pick(kernel["params"], "offset", "size") == layout
    assert kernel["param_bytes"] == (sum(layout[-1]) if layout else 0)


def test_parameter_names_and_types(kernels):
    [kernel] = kernels(".entry $k_1(.param .u64 out, .param .align 8 .b8 pair[24]) { ret; }")
    assert kernel["name"] == "$k_1"
    assert pick(kernel["params"], "name", "type") == [("out", "u64"), ("pair", "b8[24]")]


def test_comments_and_strings_declare_nothing(kernels):
    body = """
    // .entry line_comment() { ret; }
    /* .entry block_comment() { ret; } */
    .file 1 "/src/*/.entry in_string() {//k.cu"
    .entry real() { // }
        /* .shared .b8 ghost[64]; } */
        .pragma "}";
        .shared .b8 kept[8];
        ret;
    }
    .entry without_list { ret; }
    """
    assert pick(kernels(body), "name", "shared_bytes") == [("real", 8), ("without_list", 0)]


def test_prototypes_are_no_rows(kernels):
    body = """
    .extern .func (.param .b32 r) vprintf (.param .b64 f, .param .b64 a);
    .extern .entry elsewhere (.param .u32 a);
    .func (.param .b32 r) helper (.param .b32 x);
    .entry k() { ret; }
    .func (.param .b32 r) helper (.param .b32 x) { ret; }
    """
    assert pick(kernels(body), "name") == ["k"]
    assert pick(kernels(body, "--functions"), "name", "is_kernel") == [("k", True), ("helper", False)]


def test_registers_and_shared_memory(kernels):
    body = """
    .extern .shared .align 16 .b8 dynamic[];
    .entry k() {
        .reg .pred %p<3>;
        .reg .b32 %r<4>, one, two;
        { .reg .b32 inner; }
        .shared .align 4 .f32 tile[4][8];
        .shared .u32 flag;
        ld.shared.u32 %r1, [flag];
    }
    """
    [kernel] = kernels(body)
    assert dict(pick(kernel["virtual_registers"], "type", "count")) == {"pred": 3, "b32": 7}
    assert (kernel["shared_bytes"], kernel["registers"]) == (4 * 8 * 4 + 4, None)


def test_launch_directives(kernels):
    first, second = kernels(
        ".entry a() .maxntid 16, 8 .maxclusterrank 4 { ret; }\n"
        ".entry b() .reqntid 128 .explicitcluster .reqnctapercluster 2, 4, 1 { ret; }"
    )
    assert (first["max_threads"], first["max_cluster_blocks"], first["cluster_size"]) == (128, 4, None)
    assert (second["required_threads"], second["cluster_size"]) == ([128, 1, 1], [2, 4, 1])


@pytest.mark.parametrize("text", [cuda.ptx()[:-12], cuda.ptx(body="/* cut short")], ids=["in a body", "in a comment"])
def test_cut_text_is_damage(text, tmp_path):
    code, _, problems = report("kernels", save(tmp_path, text))
    assert (code, pick(problems, "kind")) == (3, ["damaged"])


@pytest.mark.parametrize("text", [b'source = """\n' + cuda.ptx() + b'"""\n', b".version of this file: 2\n"])
def test_other_text_is_not_ptx(text, tmp_path):
    assert rows("list", save(tmp_path, text)) == []


def test_a_pointer_to_shared_memory_declares_none(tmp_path):
    body = ".entry k(.param .u64 .ptr .shared .align 4 k_param_0,\n.param .u32 k_param_1)\n{ ret; }"
    found = rows("kernels", save(tmp_path, cuda.ptx(body=body)))
    assert pick(found, "name", "shared_bytes", "param_bytes") == [("k", 0, 12)]


def test_declarations_beside_pointer_parameters_are_kept(kernels):
    first = ".entry a(.param .u64 .ptr .shared a_param_0) .maxntid 64 { mov.u32 %r1, one; }"
    second = ".entry b .maxntid 32 { mov.u32 %r1, two; call (x), f, (y); }"
    last = ".entry c(.param .u8 c_param_0, .param .u64 .ptr .global c_param_1) { mov.u32 %r1, three; }"
    found = kernels(f".shared .b8 one[4]; {first} .shared .b8 two[8]; {second} {last} .shared .b8 three[16];")
    expected = [("a", 4, 8, 64), ("b", 8, 0, 32), ("c", 16, 16, None)]
    assert pick(found, "name", "shared_bytes", "param_bytes", "max_threads") == expected


def test_source_file_names_declare_nothing(tmp_path):
    files = '.file 1 "/src/my.func.cu"\n.file 2 "/a/.entry x/.entry y.cu"\n.file 3 "/a .shared/b.cu"\n'
    assert pick(rows("kernels", save(tmp_path, cuda.ptx(body=files + ".entry k() { ret; }"))), "name") == ["k"]


def test_hexadecimal_launch_bounds(tmp_path):
    path = save(tmp_path, cuda.ptx(body=".entry k() .maxntid 0x100, 2, 1 { ret; }"))
    assert pick(rows("kernels", path), "max_threads") == [512]


def test_an_array_length_that_is_a_sum_is_not_guessed(tmp_path):
    code, found, problems = report("kernels", save(tmp_path, cuda.ptx(body=".entry k() { .shared .b8 a[2+3]; }")))
    assert (code, found, len(problems)) == (3, [], 1)


@pytest.mark.parametrize(
    "body",
    [".entry k " + ".pragma " * 200_000 + "{ ret; }", ".entry k { .reg .b32 " + "a[" * 100_000 + "; }"],
    ids=["pragmas", "brackets"],
)
def test_repeated_openings_take_linear_time(body, tmp_path):
    assert pick(rows("kernels", save(tmp_path, cuda.ptx(body=body))), "name") == ["k"]
