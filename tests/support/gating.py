"""A project with wheels and settings, and the gate's answer on it."""

import json
import re
from urllib.parse import unquote

from tests.support.builders import cuda, hosts
from tests.support.cli import run

BASELINE = 'baseline = "base.json"\n'


def wheel_name(python="cp311", version="1.0", platform="manylinux_2_28_x86_64"):
    return f"dist/demo-{version}-{python}-{python}-{platform}.whl"


def wheel(*sms, **others):
    """`demo/libdemo.so` has these targets, and each keyword is one more library."""
    libraries = {"libdemo": cuda.library(*sms), **others}
    return hosts.wheel({f"demo/{name}.so": data for name, data in libraries.items()})


def damaged_library():
    """Its headers are sound, so the damage shows only in decoding."""
    return hosts.elf({".nv_fatbin": cuda.fatbin(cuda.entry(sm=80, codec="zstd", stored=b"not zstd at all!"))})


class Project:
    def __init__(self, folder):
        self.folder = folder

    def configure(self, keys):
        (self.folder / "pyproject.toml").write_text(f'[tool.gpubin]\npaths = ["dist/*"]\n{keys}\n')

    def build(self, files):
        """Replaces the last build."""
        for old in self.folder.glob("dist/*"):
            old.unlink()
        for name, data in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)

    def accept(self, files):
        self.build(files)
        result = run("gate", "--update")
        assert result.code == 0, result


def judged(*args):
    """The exit code, and the verdicts of the rows that did not pass, by file and test."""
    result = run("gate", *args, "--format", "json")
    assert result.out, result.err
    rows = json.loads(result.out)["rows"]
    return result.code, {(row["file"], row["test"]): row["verdict"] for row in rows if row["verdict"] != "pass"}


def commands(log):
    """What GitHub's runner would obey, by the rules of its ActionCommand.cs: the name, properties and message."""
    found = []
    for line in re.split(r"\r|\n", log):
        if match := re.fullmatch(r"\s*::(\S+?)(?: (.*?))?::(.*)", line):
            properties = dict(pair.split("=", 1) for pair in (match[2] or "").split(",") if pair)
            found.append((match[1], {name: unquote(text) for name, text in properties.items()}, unquote(match[3])))
        else:
            assert "##[" not in line
    return found
