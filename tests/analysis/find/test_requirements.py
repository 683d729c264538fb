"""`check` on requirements: it judges what pip installs, as it judges that once it is installed."""

import json
import random
import sys
from hashlib import sha256

import pytest

import gpubin
from tests.support import tools
from tests.support.builders import amd, cuda
from tests.support.checking import code, cubin, library
from tests.support.cli import pick, run
from tests.support.environments import MODULE, NVIDIA, answer, loading, shared
from tests.support.publishing import answered, for_gpus, installed


def would_install(*words):
    return sorted(answered("check", *words, "--gpu=a100")[1]["would_install"])


def by_pip(*words):
    """None if pip finds no solution."""
    try:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report=-"]
        report = json.loads(tools.output(*pip, *words))
    except AssertionError:
        return None
    return sorted("{name} {version}".format(**one["metadata"]) for one in report["install"])


@pytest.mark.parametrize("seed", range(6))
def test_versions_are_those_that_pip_chooses(seed, start, monkeypatch):
    """Each package needs only later ones, which leaves one solution with the newest versions."""
    chance, index, names = random.Random(seed), start(random.Random(seed).choice(["html", "json"])), "abcde"
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    for place, name in enumerate(names):
        for version in ("1.0", "2.0", "3.0", "4.0rc1"):
            bounds = ["", "", "<3", ">=2", "==2.0", "!=3.0", "[more]", ">9; os_name == 'nt'", "<2; extra == 'more'"]
            needs = [other + chance.choice(bounds) for other in names[place + 1 : place + 3]]
            wheel = index.publish(f"{name}=={version}", {}, *needs)
            index.yanked.update([wheel] * (index.form == "json" and chance.random() < 0.2))
    theirs = by_pip("a>0")
    assert would_install("a>0") == theirs if theirs else run("check", "a>0").code == 2


def test_a_conflict_names_both_sides(index):
    for title, *needs in (["a==1.0", "c<2"], ["b==1.0", "c>=2"], ["c==1.0"], ["c==2.0"]):
        index.publish(title, {}, *needs)
    result = run("check", "a==1.0", "b==1.0", "--gpu=a100")
    assert result.code == 2 and "a 1.0 needs c<2" in result.err and "b 1.0 needs c>=2" in result.err


def _stacks():
    user = shared(gpu=NVIDIA, takes={"libhelp.so.1": ["help"]}, rpath="$ORIGIN/../helper:$ORIGIN/../../..")
    files = {"lib.so": user, "__init__.py": loading("lib.so")}
    helper, old = (shared("libhelp.so.1", gives=[name]) for name in ("help", "other"))
    module = {f"/net/_c{MODULE}": shared(gpu=NVIDIA, module="_c"), "/net/__init__.py": "from . import _c\n"}
    plain = module | {f"/net/_c{MODULE}": shared(module="_c")}
    split = amd.kpack_split("lib.so", ["../.kpack/net_@GFXARCH@.kpack"])

    def archive(target):
        return {f"/.kpack/net_{target}.kpack": amd.kpack({"lib.so#0": {target: amd.code_object(target)}})}

    return {
        "works": (0, {"net": (files, "helper"), "helper": ({"libhelp.so.1": helper},)}),
        "missing-library": (1, {"net": (files,)}),
        "missing-symbol": (1, {"net": (files, "helper"), "helper": ({"libhelp.so.1": old},)}),
        "unreachable-library": (1, {"net": (files, "far"), "far": ({"libhelp.so.1": helper},)}),
        "works from platlib": (
            0,
            {"net": (files, "far"), "far": ({"/far-1.0.data/platlib/helper/libhelp.so.1": helper},)},
        ),
        "works from data": (0, {"net": (files, "far"), "far": ({"/far-1.0.data/data/lib/libhelp.so.1": helper},)}),
        "works from the system": (0, {"net": ({"lib.so": shared(gpu=NVIDIA, takes={"libm.so.6": []})},)}),
        "missing-library by name": (3, {"net": ({"lib.so": shared(gpu=NVIDIA, texts=["libcublas.so.7"])},)}),
        "overwritten": (1, {"net": ({}, "x-gpu", "x"), "x-gpu": (module,), "x": (plain,)}),
        "overwritten by what needs it": (1, {"net": ({}, "x-gpu"), "x-gpu": (module, "x"), "x": (plain,)}),
        "no-code": (1, {"net": ({}, "k"), "k": (for_gpus(90),)}),
        "works without a feature": (
            0,
            {"net": (for_gpus(80), "k"), "k": ({"libcusparseLt.so.0": library([code(90)])},)},
        ),
        "works beside what nothing uses": (
            0,
            {"net": ({}, "k", "nvidia-curand-cu12"), "k": (for_gpus(80),), "nvidia-curand-cu12": (for_gpus(90),)},
        ),
        "works on AMD from a second archive": (
            0,
            {"net": ({"lib.so": split, **archive("gfx1100")}, "one"), "one": (archive("gfx942"),)},
        ),
        "works from a set in two wheels": (
            0,
            {"net": ({"k/a_sm80.cubin": cubin(80)}, "more"), "more": ({"/net/k/a_sm90.cubin": cubin(90)},)},
        ),
        "works on AMD from archives": (
            0,
            {"net": ({"lib.so": split}, "one", "two"), "one": (archive("gfx942"),), "two": (archive("gfx1100"),)},
        ),
    }


@pytest.fixture(scope="module")
def stacks():
    return _stacks()


STACKS = [
    *("works without a feature", "works beside what nothing uses", "works on AMD from a second archive"),
    *("works", "works from platlib", "works from data", "works from the system", "works from a set in two wheels"),
    *("works on AMD from archives", "missing-library", "missing-library by name", "missing-symbol", "no-code"),
    *("unreachable-library", "overwritten", "overwritten by what needs it"),
]


@pytest.mark.parametrize("name", STACKS)
def test_the_answer_is_that_for_the_installed_environment(name, stacks, start, tmp_path, monkeypatch):
    (status, packages), index, gpu = stacks[name], start(), "gfx942" if "AMD" in name else "a100"
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    for project, contents in packages.items():
        index.publish(f"{project}==1.0", *contents)
    answers = answer("net==1.0", gpu=gpu), answer(installed(tmp_path, "pip install net").prefix, gpu=gpu)
    planned, real = (
        (
            own,
            pick(summary["findings"], "cause", "packages"),
            pick(summary["packages"], "package", "status"),
            summary["gpus"],
        )
        for own, summary in answers
    )
    assert planned == real
    assert (planned[0], [cause for cause, _ in planned[1]]) == (status, [name.split()[0]] * bool(status))
    assert answered("find", "net", f"--gpu={gpu}")[0] == status


def test_commands_do_not_name_the_environment_that_was_planned(stacks, index):
    for project, contents in stacks["unreachable-library"][1].items():
        index.publish(f"{project}==1.0", *contents)
    out = run("check", "net==1.0", "--gpu=a100").out
    assert 'export LD_LIBRARY_PATH="$VIRTUAL_ENV/lib/' in out and "new environment" not in out


def test_ignoring_kernels_of_a_wheel_that_was_read_without_their_names(index):
    late = [code(90, *(f"late{number}" for number in range(9)))]
    index.publish("net==1.0", {"a.so": library([code(80), code(90)], late)})
    statuses = [run("check", "net==1.0", "--gpu=a100", *flags).code for flags in ([], ["--ignore=late[0-6]"])]
    assert statuses == [1, 1]
    assert run("check", "net==1.0", "--gpu=a100", "--ignore=late*").code == 0


REQUIREMENTS = """# comment
--extra-index-url {other}
-r more/base.txt
net >= 1.0, \\
    < 3  # comment
absent ; sys_platform == "win32"
{wheel}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_requirements_file_as_people_save_it(encoding, newline, start, tmp_path, monkeypatch):
    index, other, local = start(), start("json"), start()
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    for version in ("1.0", "2.0", "3.0"):
        index.publish(f"net=={version}", for_gpus(80))
        other.publish(f"base=={version}")
    text = REQUIREMENTS.format(other=other.url, wheel=local.folder / local.publish("mine==1.0"))
    (tmp_path / "more").mkdir()
    for name, own in {"r.txt": text, "more/base.txt": "base\n-c limits.txt", "more/limits.txt": "base<2\nx<1"}.items():
        (tmp_path / name).write_text(own, encoding, newline=newline)
    assert would_install("-r", "r.txt") == ["base 1.0", "mine 1.0", "net 2.0"]
    if (encoding, newline) == ("utf-8", "\n"):
        assert by_pip("-r", "r.txt") == ["base 1.0", "mine 1.0", "net 2.0"]
        assert gpubin.check_requirements(gpu="a100", files="r.txt").passed


def test_hashes_choose_the_file(index, tmp_path):
    wanted = sha256((index.folder / index.publish("net==1.0", for_gpus(80), tag="py3-none-any")).read_bytes())
    index.publish("net==1.0", for_gpus(90))
    (tmp_path / "r.txt").write_text(f"net==1.0 \\\n    --hash=sha256:{wanted.hexdigest()} \\\n --hash sha256:00\n")
    assert [run("check", *words, "--gpu=a100").code for words in (["net==1.0"], ["-r", "r.txt"])] == [1, 0]


@pytest.mark.parametrize(
    "line", ["-e .", ".", "git+https://me:word@host.invalid/x.git", "x @ git+https://host.invalid/x"]
)
def test_source_code_leaves_the_answer_unknown(line, index, tmp_path):
    index.publish("net==1.0", for_gpus(80))
    (tmp_path / "r.txt").write_text(f"net\n{line}\n")
    result = run("check", "-r", "r.txt", "--gpu=a100")
    assert result.code == 3 and "built from source" in result.err and "word" not in result.err + result.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("net=1.0", "r.txt: line 2: 'net=1.0' is not a requirement"),
        ("--no https://me:word@host.invalid", "r.txt: line 2: --no is not an option"),
        ("-i", "line 2: --index-url needs a value"),
        ("-r r.txt", "include each other"),
        ("-r typo.txt", "typo.txt: cannot open"),
        ("net-1.0-py3-none-any.whl", "cannot open"),
        ("net.whl", "not a requirement"),
        ("dist/net", "cannot open"),
        ("", "no requirement to check in r.txt"),
    ],
)
def test_a_bad_file(line, message, index, tmp_path):
    (tmp_path / "r.txt").write_text(f"# first\n{line}\n")
    result = run("check", "-r", "r.txt", "--gpu=a100")
    assert (result.code, index.requests) == (2, []) and message in result.err and "word" not in result.err


@pytest.mark.parametrize(
    "words",
    [
        *(["venv"], ["net"], ["net[gpu]"], ["dist/net==1.0"], ["net==1.0+cu118.whl"], ["net=1.0"], ["libnet.so.1"]),
        *(["requirements.txt"], ["net-1.0-py3-none-any.whl"], ["net==1.0", "vnev"], ["net==1.0", "."], ["-r", "typo"]),
        *(["net==1.0", "--expect=8.0"], [".", "--python=3.12"]),
    ],
    ids=" ".join,
)
def test_a_mistyped_path_is_never_looked_up(words, index):
    index.publish("net==1.0", for_gpus(80))
    assert (run("check", *words, "--gpu=a100").code, index.requests) == (2, [])


def test_a_file_that_is_called_like_a_requirement_is_a_file(index, tmp_path):
    (tmp_path / "net==1.0").write_bytes(for_gpus(80)["lib.so"])
    assert (run("check", "net==1.0", "--gpu=a100").code, index.requests) == (0, [])
    with pytest.raises(gpubin.InputError):
        gpubin.check("net==2.0", "a100")
    assert not index.requests


def test_a_wheel_beside_requirements_and_the_common_gpus(index, start):
    index.publish("kernels==1.0", for_gpus(80))
    local = start()
    result = run("check", local.folder / local.publish("mine==1.0", {}, "kernels"), "kernels>0")
    assert result.code == 0 and "A100" in result.out and "MI300X" not in result.out
    assert "pip would install 2 packages" in result.out


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("net==1.0 --index-url {other}", ""),
        ("--extra-index-url {other}\n--index-url {main}\nnet", ""),
        ("--index-url {main}\n--extra-index {other}\nnet", ""),
        ("-i{main}\nnet", "--extra-index-url={other}"),
        ("--index-url={main}\nnet", "--index-url={other}"),
        ("net\n./absent ; sys_platform == 'win32'", "--extra-index-url={other}"),
    ],
)
def test_a_files_indexes_count_as_they_do_for_pip(text, flags, start, tmp_path, monkeypatch):
    main, other = start(), start()
    monkeypatch.setenv("PIP_INDEX_URL", main.url)
    main.publish("net==1.0", for_gpus(80))
    other.publish("net==1.0+cu118", for_gpus(80))
    text, flags = (one.format(main=main.url, other=other.url) for one in (text, flags))
    (tmp_path / "r.txt").write_text(text)
    ours = would_install("-r", "r.txt", *flags.split())
    # pip wants the folder even where its condition does not hold.
    (tmp_path / "r.txt").write_text(text.partition("./absent")[0])
    assert ours == by_pip("-r", "r.txt", *flags.split())


def test_the_search_that_is_offered_looks_in_the_same_folder(start, tmp_path):
    shelf = start()
    shelf.publish("net==1.0", for_gpus(60))
    shelf.publish("net==2.0", for_gpus(80))
    (tmp_path / "r.txt").write_text(f"-f {shelf.folder}\nnet\n")
    [finding] = gpubin.check_requirements(gpu="p100", files="r.txt").findings
    assert f"pip install net==1.0 --find-links {shelf.folder}" in run(*finding.find.split()[1:]).out


def test_why_no_file_will_do(index, tmp_path):
    index.publish("net==1.0", for_gpus(80), python=">=3.40")
    assert "needs Python >=3.40" in run("check", "net==1.0").err
    assert "needs Python >=3.40" in run("find", "net", "--gpu=a100").err
    (tmp_path / "r.txt").write_text("net==1.0 --hash=sha256:00")
    assert "one of the hashes" in run("check", "-r", "r.txt").err


def test_the_runtime_that_is_installed_chooses_the_build_whatever_the_driver_supports(index):
    def build(sm, toolkit):
        return shared(
            gpu=(".nv_fatbin", cuda.fatbin(code(sm, toolkit=toolkit))),
            takes={"libcudart.so.12": []},
            rpath="$ORIGIN/../runtime",
        )

    index.publish("net==1.0", {"lib_cuda124.so": build(90, 124), "lib_cuda128.so": build(80, 128)}, "runtime")
    index.publish("runtime==1.0", dict.fromkeys(["libcudart.so.12", "libcudart.so.12.8.1"], shared("libcudart.so.12")))
    assert answered("find", "net", "--gpu=a100", "--cuda=12.4")[0] == 0


def test_damage_in_an_image_that_the_first_reading_leaves_out(index, monkeypatch):
    monkeypatch.setattr("gpubin.loading.samples._SAMPLE_BYTES", 0)
    large = cuda.cubin(90, [cuda.Function(code=bytes(100_000))])
    broken = cuda.entry(large[:64] + bytes(len(large) - 64), 90)
    wheel = index.publish("net==1.0", {"a.so": library([code(80), broken])})
    statuses = [run("check", source, "--gpu=h100").code for source in (index.folder / wheel, "net==1.0")]
    assert statuses == [3, 3]
