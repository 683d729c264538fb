"""Which version `find` names, and that pip then installs one that passes."""

import json
import shlex
import sys

import pytest

import gpubin
from tests.support.cli import pick, run
from tests.support.environments import NVIDIA, Environment, answer, loading, shared
from tests.support.publishing import answered, for_gpus, found, installed

THIS = f"cp3{sys.version_info.minor}"


@pytest.fixture
def history(index):
    index.publish("net==1.0", for_gpus(50, 60, 70, toolkit=118))
    index.publish("net==2.0", for_gpus(60, 70, 80))
    index.publish("net==2.1", for_gpus(70, 80, 90))
    index.publish("net==2.2", {})
    index.publish("net==3.0", for_gpus(75, 80, 90, toolkit=130))
    return index


@pytest.mark.parametrize(
    ("requirement", "question", "version"),
    [
        ("net", "h100", "3.0"),
        ("net", "1080ti", "2.0"),
        ("net", "a100 --driver=570", "2.1"),
        ("net", "v100 --driver=470", "1.0"),
        ("net", "v100,h100", "2.1"),
        ("Net<2.1", "v100", "2.0"),
        ("net!=2.0", "1080ti", "1.0"),
        ("net", "1080ti,h100", None),
        ("net<2.1", "h100", None),
        ("net", "mi300x", None),
    ],
)
def test_a_version_can_be_too_new_too_old_or_broken(requirement, question, version, history):
    assert found(requirement, *question.split()) == (0 if version else 1, version)


def test_the_answer_leads_with_the_version_and_the_command(history):
    lines = run("find", "net", "--gpu=1080ti").out.splitlines()
    assert lines[:2] == [
        "net 2.0 is the newest that works on 1080ti (6.1), with driver 525 to 580",
        "  pip install net==2.0",
    ]
    assert "  fails    3.0, 2.1" in lines and len(lines) < 15
    assert run("find", "net", "--gpu=rtx5090").out.startswith("No version of net works on rtx5090\n")


def test_rows_and_bytes(history):
    _, summary, rows = answered("find", "net", "--gpu=1080ti")
    assert pick(rows, "version", "verdict") == [("3.0", "none"), ("2.2", "none"), ("2.1", "none"), ("2.0", "native")]
    assert "6.1" in rows[0]["reason"] and "no NVIDIA code" in rows[1]["reason"]
    assert summary["fetched_bytes"] == history.sent.total() == sum(pick(rows, "fetched_bytes"))
    assert gpubin.find("net", "1080ti").command == summary["command"]


def test_a_driver_that_cannot_run_the_gpu_needs_no_search(history):
    result = run("find", "net", "--gpu=1080ti", "--driver=590")
    assert (result.code, history.requests) == (1, [])
    assert "last driver is 580" in result.err


def test_the_dependency_that_pip_would_choose_decides(index):
    index.publish("kernels==1.0", for_gpus(60, 80))
    index.publish("kernels==2.0", for_gpus(80))
    index.publish("app==1.0", {}, "kernels<2")
    index.publish("app==2.0", {}, "kernels")
    index.publish("app==3.0", {}, "kernels>2")
    _, summary, rows = answered("find", "app", "--gpu=p100")
    assert pick(rows, "version", "cause") == [("3.0", "unresolvable"), ("2.0", "no-code"), ("1.0", None)]
    assert "no index has kernels>2" in rows[0]["reason"]
    assert summary["command"] == "pip install app==1.0"


def test_extras(index):
    index.publish("kernels==1.0", for_gpus(80))
    index.publish("app==1.0", {}, "kernels; extra == 'big-gpu'")
    assert found("app", "a100") == (1, None)
    assert answered("find", "app[big-gpu]", "--gpu=a100")[1]["command"] == "pip install 'app[big-gpu]==1.0'"


@pytest.mark.parametrize(("pip", "is_upgraded"), [("23.2.1", True), ("23.3", False)])
def test_a_pip_that_would_miss_an_extra_is_upgraded(pip, is_upgraded, index, tmp_path, monkeypatch):
    index.publish("kernels==1.0", for_gpus(80))
    index.publish("plugin==1.0", {}, "kernels; extra == 'with-cuda'")
    index.publish("app==1.0", {}, "plugin[with_cuda]")
    monkeypatch.setenv("VIRTUAL_ENV", str(Environment(tmp_path).install(f"pip=={pip}", {}).prefix))
    assert gpubin.find("app", "a100").command == "pip install --upgrade pip && " * is_upgraded + "pip install app==1.0"


def test_a_release_whose_library_cannot_be_loaded(index, tmp_path):
    main = shared(gpu=NVIDIA, takes={"libhelp.so.1": ["help"]}, rpath="$ORIGIN/../helper")
    files = {"lib.so": main, "__init__.py": loading("lib.so")}
    index.publish("helper==1.0", {"libhelp.so.1": shared("libhelp.so.1", gives=["help"])})
    index.publish("helper==2.0", {"libhelp.so.1": shared("libhelp.so.1", gives=["other"])})
    index.publish("net==1.0", files, "helper<2")
    index.publish("net==2.0", files, "helper")
    index.publish("net==3.0", files)
    _, summary, rows = answered("find", "net", "--gpu=a100")
    assert pick(rows, "cause") == ["missing-library", "missing-symbol", None]
    for number, (command, works) in enumerate([(summary["command"], True), ("pip install net==2.0", False)]):
        (folder := tmp_path / str(number)).mkdir()
        environment = installed(folder, command)
        assert (environment.shell("python -c 'import net'").returncode == 0) == works
        assert answer(environment.prefix)[0] == (not works)


def test_yanked_files_count_only_when_pinned(index):
    index.publish("net==1.0", for_gpus(80))
    index.yanked.add(index.publish("net==2.0", for_gpus(80)))
    assert [found(one, "a100")[1] for one in ("net", "net==2.0")] == ["1.0", "2.0"]
    assert run("find", "net==2.*", "--gpu=a100").code == 2


def test_pre_releases_count_only_when_asked_for(index, monkeypatch):
    index.publish("net==1.0", for_gpus(80))
    index.publish("net==2.0rc1", for_gpus(80, 90))
    assert [found(one, "a100")[1] for one in ("net", "net>=1.0rc1", "net>1")] == ["1.0", "2.0rc1", "2.0rc1"]
    assert (found("net", "h100"), found("net", "h100", "--pre")) == ((1, None), (0, "2.0rc1"))
    monkeypatch.setenv("PIP_PRE", "yes")
    assert found("net", "a100") == (0, "2.0rc1")


@pytest.mark.parametrize(
    ("flags", "version"),
    [
        ([], "1.0"),
        (["--python=3.8"], "2.0"),
        (["--python=3.40"], "5.0"),
        (["--python=3.30"], "4.0"),
        (["--python=3.8", "--platform=linux_aarch64"], "6.0"),
        (["--python=3.8", "--platform=linux/arm64"], "6.0"),
        (["--python=3.8", "--platform=manylinux2014_aarch64"], "0.5"),
        (["--platform=win_amd64"], "7.0"),
    ],
)
def test_python_and_platform(flags, version, index):
    index.publish("net==0.5", for_gpus(80), tag="py3-none-any")
    index.publish("net==1.0", for_gpus(80), tag=f"{THIS}-{THIS}-manylinux2014_x86_64")
    index.publish("net==2.0", for_gpus(80), tag="cp38-cp38-manylinux1_x86_64")
    index.pythons[index.publish("net==4.0", for_gpus(80))] = ">=3.30"
    index.publish("net==5.0", for_gpus(80), python=">=3.40")
    index.publish("net==6.0", for_gpus(80), tag="cp37-abi3-manylinux_2_28_aarch64")
    index.publish("net==7.0", for_gpus(80), tag="py3-none-win_amd64")
    _, summary, rows = answered("find", "net", "--gpu=a100", *flags)
    assert (summary["version"], len(rows)) == (version, 1)


def test_conditions_are_those_of_the_platform_that_was_named(index):
    index.publish("old==1.0", for_gpus(60), tag="py3-none-any")
    index.publish(
        "net==1.0", for_gpus(80), "old; sys_platform == 'linux' and python_version > '3.9'", tag="py3-none-any"
    )
    flags = ("--platform=linux", "--platform=windows", "--python=3.9")
    assert [found("net", "a100", flag)[0] for flag in flags] == [1, 0, 0]


@pytest.mark.parametrize(("main", "other"), [("2.0", "2.0+cu118"), ("2.0+cu130", "2.0"), ("2.0", "2.0")])
@pytest.mark.parametrize("works", ["main", "other"])
def test_the_command_takes_the_very_build_from_either_index(main, other, works, index, start, tmp_path):
    second = start()
    index.publish("net==1.0", for_gpus(60))
    index.publish(f"net=={main}", for_gpus(60 if works == "main" else 80))
    second.publish(f"net=={other}", for_gpus(60 if works == "other" else 80))
    status, summary, _ = answered("find", "net", "--gpu=p100", "--extra-index-url", second.url)
    assert (status, summary["version"]) == (0, main if works == "main" else other)
    assert answer(installed(tmp_path, summary["command"]).prefix, gpu="p100")[0] == 0


def test_a_mirror_is_not_another_build(index, start):
    mirror = start()
    for own in (index, mirror):
        own.publish("net==1.0", for_gpus(60))
        own.publish("net==2.0", for_gpus(80))
    _, summary, rows = answered("find", "net", "--gpu=p100", "--extra-index-url", mirror.url)
    assert (summary["command"], len(rows)) == (f"pip install net==1.0 --extra-index-url {mirror.url}", 2)


def test_source_code_is_neither_fetched_nor_taken_to_fail(index):
    index.publish("net==1.0", for_gpus(80))
    index.publish("net==2.0", for_gpus(80), "extension")
    for name in ("net-3.0.tar.gz", "extension-1.0.tar.gz"):
        (index.folder / name).write_bytes(b"source")
    status, summary, rows = answered("find", "net", "--gpu=a100")
    assert (status, summary["version"], pick(rows, "verdict")) == (0, "1.0", ["unknown", "unknown", "native"])
    assert "is known to work" in run("find", "net", "--gpu=a100").out
    assert found("net", "a100", "--ignore=extension*") == (0, "2.0")
    assert found("extension", "a100") == found("net>1", "a100") == (3, None)
    assert not [path for path, _ in index.requests if path.endswith(".tar.gz")]


def test_the_search_stops_where_versions_say_nothing_about_the_gpu(index):
    index.publish("net==1.0", for_gpus(80))
    for major in range(2, 9):
        index.publish(f"net=={major}.0", {})
    status, summary, rows = answered("find", "net", "--gpu=a100")
    assert (status, len(rows), summary["untried"]) == (3, 6, "net<=2.0")
    assert found(summary["untried"], "a100") == (0, "1.0")


def test_it_goes_on_past_any_number_that_lack_the_gpu(index):
    index.publish("net==1.0", for_gpus(60))
    for major in range(2, 12):
        index.publish(f"net=={major}.0", for_gpus(80))
    assert found("net", "p100") == (0, "1.0")


def test_constraints_that_pip_is_configured_with(history, tmp_path, monkeypatch):
    (tmp_path / "limits.txt").write_text("net<2.1\nnet<1; python_version < '3'\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "limits.txt"))
    assert found("net", "a100") == (0, "2.0")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nett"], "no index has nett"),
        (["net>9"], "there is 1.0 to 3.0"),
        (["net", "--platform=win_amd64"], "no index has net for Python 3"),
        (["net=2.0"], "not a requirement"),
        (["requirements.txt"], "not a requirement"),
        (["environment.yml"], "looks like a file"),
        (["net", "--python=2.7"], "not a Python version"),
        (["net", "--platform=macosx_14_0_arm64"], "not a platform"),
    ],
)
def test_bad_questions(words, message, history):
    result = run("find", *words, "--gpu=a100")
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err


def test_check_offers_a_search_for_the_package_that_people_import(index, tmp_path):
    index.publish("nvidia-curand-cu12==1.0", for_gpus(60, 80))
    index.publish("nvidia-curand-cu12==2.0", for_gpus(80))
    index.publish("net==1.0", for_gpus(60, 80), "nvidia-curand-cu12==1.0; extra == 'gpu'", "pytest; extra == 'test'")
    index.publish("net==2.0", for_gpus(60, 80), "nvidia-curand-cu12==2.0; extra == 'gpu'")
    environment = installed(tmp_path, "pip install 'net[gpu]'")
    for source in (environment.prefix, "net[gpu]==2.0"):
        [line] = [
            line for line in run("check", source, "--gpu=p100,a100", "--driver=535").out.splitlines() if "find" in line
        ]
        command = shlex.split(line.removeprefix("  to find: "))
        assert command[:7] == ["gpubin", "find", "net[gpu]", "--gpu", "p100,a100", "--driver", "535"]
        assert json.loads(run(*command[1:], "--format=json").out)["summary"]["version"] == "1.0"


@pytest.mark.parametrize("fault", ["a label", "another build", "a dependency"])
def test_the_command_mends_the_environment_that_prompted_the_search(fault, start, tmp_path, monkeypatch):
    before, index = start(), start()
    before.publish("net==1.0+cu128" if fault == "a label" else "net==1.0", for_gpus(80), "kernels")
    before.publish("kernels==1.0", for_gpus(80 if fault == "a dependency" else 60))
    if fault == "a dependency":
        before.publish("net==1.0", for_gpus(60), "kernels")
    index.publish("net==1.0", for_gpus(60), "kernels")
    index.publish("kernels==2.0", for_gpus(60))
    environment = installed(tmp_path, f"pip install net -i {before.url}")
    monkeypatch.setenv("VIRTUAL_ENV", str(environment.prefix))
    assert answer(environment.prefix, gpu="p100")[0] == 1
    command = answered("find", "net", "--gpu=p100", "-i", index.url)[1]["command"]
    assert ("--force-reinstall" in command) == (fault == "another build")
    environment.shell(command.replace("pip", f"pip --python {environment.prefix}", 1), is_offline=False)
    assert answer(environment.prefix, gpu="p100")[0] == 0


def test_an_environment_that_uv_made_gets_uvs_command(start, tmp_path, monkeypatch):
    index, environment = start(), Environment(tmp_path)
    index.publish("net==1.0", for_gpus(60))
    with (environment.prefix / "pyvenv.cfg").open("a") as file:
        file.write("uv = 0.9.0\n")
    monkeypatch.setenv("VIRTUAL_ENV", str(environment.prefix))
    assert gpubin.find("net", "p100", index_url=index.url).command.startswith("pip install")
    monkeypatch.delenv("PIP_INDEX_URL")
    assert gpubin.find("net", "p100", index_url=index.url).command == f"uv pip install net==1.0 --index-url {index.url}"


def test_wheels_that_pip_would_pass_over(index):
    index.publish("net==1.0", for_gpus(80), "helper")
    index.publish("net==2.0", for_gpus(80), "other @ https://host.invalid/other-1.0-py3-none-win32.whl")
    index.publish("net==2.1", for_gpus(80), "other @ http://[broken/other-1.0-py3-none-any.whl")
    wheel = index.folder / index.publish("net==3.0", for_gpus(80))
    wheel.rename(str(wheel).replace("net-3.0", "net-3.0+cu12"))
    index.publish("helper==1.0")
    index.publish("helper==2.0", {}, "other>=1.8.*")
    status, _, rows = answered("find", "net", "--gpu=a100")
    assert (status, pick(rows, "cause")) == (0, ["unresolvable"] * 3 + [None])


def test_warnings(index):
    index.yanked.add(index.publish("net==1.0", for_gpus(80)))
    warnings = gpubin.find("net[cdua]==1.0", "a100").warnings
    assert warnings == ("net 1.0 has been yanked", "net 1.0 has no extra called cdua")
    assert "has been yanked" in run("find", "net", "--gpu=a100").err


def test_only_source_is_no_doubt_if_it_is_older(index):
    index.publish("net==2.0", for_gpus(90))
    (index.folder / "net-1.0.tar.gz").touch()
    assert found("net", "a100") == (1, None)
    (index.folder / "net-3.0.tar.gz").touch()
    assert found("net", "a100") == (3, None)


def test_formats_and_dates_that_pip_is_limited_to(start, monkeypatch):
    index = start("json")
    index.publish("net==1.0", for_gpus(80))
    index.uploads[index.publish("net==2.0", for_gpus(80))] = "2025-06-01T00:00:00Z"
    monkeypatch.setenv("PIP_UPLOADED_PRIOR_TO", "2025-01-01")
    assert found("net", "a100", "-i", index.url) == (0, "1.0")
    monkeypatch.setenv("PIP_NO_BINARY", "net")
    assert run("find", "net", "--gpu=a100", "-i", index.url).code == 2


def test_a_version_that_one_more_command_would_mend(index):
    index.publish("net==1.0", {"lib.so": shared(gpu=NVIDIA, takes={"libhelp.so.1": []})}, "helper")
    index.publish("helper==1.0", {"libhelp.so.1": shared("libhelp.so.1")})
    out = run("find", "net", "--gpu=a100").out
    assert out.startswith("No version of net works on a100 without more than pip would install\n")
    assert "once it is installed, run: export LD_LIBRARY_PATH=" in out
