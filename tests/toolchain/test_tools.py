"""Where tools are found, and in which order they are tried."""

from gpubin.model import Location
from gpubin.toolchain.tools import candidates, run_on
from gpubin.vendors.tools import Tool

TOOL = Tool("reader", "install it", ("vendor/*/bin",), ("$READER_HOME/bin", "$READER_UNSET/bin"), numbered=True)


def program(path, script="exit 0"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_packages_then_path_then_toolkits_and_each_copy_once(tmp_path, monkeypatch):
    places = ["site/vendor/v13/bin/reader", "path/reader-22", "path/reader-9", "home/bin/reader"]
    expected = [program(tmp_path / place) for place in places]
    (tmp_path / "path/reader").symlink_to("reader-9")
    (tmp_path / "path/reader-30").write_text("not executable")
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("READER_HOME", str(tmp_path / "home"))
    assert candidates(TOOL, [str(tmp_path / "site")]) == expected


def test_an_older_copy_gets_what_the_newest_refuses(tmp_path, monkeypatch):
    program(tmp_path / "reader-2", "echo too old >&2; exit 1")
    program(tmp_path / "reader-1", 'read line < "$2"; echo "$1 $line"')
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run_on(Location("x"), TOOL, ["-d"], memoryview(b"code\n")) == "-d code\n"
