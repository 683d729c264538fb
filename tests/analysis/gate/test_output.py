"""The gate's formats."""

import json
import re

from tests.support.builders import cuda, hosts
from tests.support.cli import run, save
from tests.support.gating import BASELINE, commands, damaged_library, wheel, wheel_name


def test_annotations_and_the_step_summary(project, monkeypatch):
    summary = save(project.folder, b"earlier step", "summary.md")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.folder.parent))
    save(project.folder, f'paths = "dist"\ngpus = "t4"\nignore = "100%25"\n{BASELINE}'.encode(), "a,b::c.toml")
    result = run("gate", "--format", "github", "--config", "a,b::c.toml")
    load, baseline, warning = commands(result.out)
    assert result.code == 1
    assert load[:2] == ("error", {"title": "gpubin gate: load failed", "file": f"{project.folder.name}/a,b::c.toml"})
    assert "none on t4\n" in load[2] and "to fix:" in load[2]
    assert baseline[0] == "error" and "base.json does not exist" in baseline[2]
    assert warning[0] == "warning" and "'100%25' waives nothing" in warning[2]
    markdown = run("gate", "--format", "markdown", "--config", "a,b::c.toml").out
    assert markdown.startswith("### Gate failed: load; cannot judge: baseline")
    assert summary.read_text().split() == ["earlier", "step", *markdown.split()]


def test_a_mistake_in_the_settings_is_annotated(project):
    project.configure('gpu = "t4"')
    result = run("gate", "--format", "github")
    [(level, _, message)] = commands(result.out)
    assert (result.code, level) == (2, "error") and "did you mean 'gpus'?" in message


def test_names_stay_text(project):
    name = "::notice::a ##[group]b\n::notice::c ``` <img>|.so"
    project.build({"::notice::x.whl": hosts.wheel({name: cuda.library(80)})})
    project.configure('gpus = "t4"')
    assert [level for level, *_ in commands(run("gate", "::notice::x.whl", "--format", "github").out)] == ["error"]
    before, fence, inside = re.split(r"(?m)^(`+)text$", run("gate", "::notice::x.whl", "--format", "markdown").out)
    assert "<img>" not in before and inside.index(fence) == len(inside) - len(fence) - 1


def test_wheels_that_fail_alike_are_explained_once(project):
    project.build({wheel_name(f"cp31{n}"): wheel(80) for n in range(3)} | {wheel_name("cp39"): wheel(70)})
    project.configure('gpus = "h100"')
    out = run("gate").out
    assert out.startswith("Gate failed: load, in 4 of 4 inputs\n")
    assert re.findall(r"has: +(\S+)", out) == ["sm_80", "sm_70"]


def test_json(project):
    project.build({wheel_name(): wheel(80, libother=damaged_library())})
    project.configure('gpus = "h100"')
    document = json.loads(run("gate", "--format", "json").out)
    assert document["summary"] == {
        "verdict": "fail",
        "warnings": [],
        "config": "pyproject.toml",
        "updated": None,
        "started": None,
    }
    assert [row["member"] for row in document["rows"][1]["detail"]["failures"]] == ["demo/libdemo.so"]
    assert [(each["member"], each["kind"]) for each in document["problems"]] == [("demo/libother.so", "damaged")]
