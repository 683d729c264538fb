"""The reading commands and `prune` work on Windows, with two worker processes."""

import json

from tests.support import windows
from tests.support.builders import heavy, hosts
from tests.support.cli import pick, rows, save
from tests.support.pruning import FAT, record_hash

# One interpreter runs every command, and only three start workers, since a process takes seconds to start under Wine.
SCRIPT = r"""
import contextlib, io, json, sys
from gpubin.cli.main import main
from gpubin.parallel.pool import Pool

def calling(*args, call=Pool.call):
    replies.append(answered := [])
    answered.append(call(*args))
    return answered[0]

replies, Pool.call = [], calling
results = {"platform": sys.platform}
for name, command in json.load(open("commands.json")).items():
    replies.clear()
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as out:
        code = main([*command.split(), "--jobs", "2"])
    results[name] = {"code": code, "out": out.buffer.getvalue().decode(), "answered": list(map(bool, replies))}
print(json.dumps(results))
"""
COMMANDS = {
    "kernels": "kernels demo-1.0-py3-none-any.whl --format json",
    "check": "check env --gpu h100,t4",
    "list": "list small --format json",
    "summary": "summary small",
    "size": "size small",
    "snapshot": "snapshot small -o baseline.json",
    "diff": "diff baseline.json small --fail-on lost-gpu",
    "gate": "gate small",
    "report": "report small -o report.html",
    "prune a wheel": "prune small.whl --for h100 -o pruned.whl",
    "prune a copy": "prune small --for a100 -o copy",
    "prune in place": r"prune env\lib --for h100 --in-place",
}


def test_reading_and_pruning(tmp_path):
    dll = hosts.pe({".nv_fatb": FAT})
    save(tmp_path, dll, "small/lib/small.dll")
    save(tmp_path, hosts.wheel({"demo/small.dll": dll}), "small.whl")
    save(tmp_path, hosts.wheel({"demo/big.so": heavy.library() + bytes(5 << 20)}), "demo-1.0-py3-none-any.whl")
    save(tmp_path, heavy.library() + bytes(17 << 20), "env/lib/big.so")
    save(tmp_path, b"lib/big.so,,\r\n", "env/demo-1.0.dist-info/RECORD")
    for number in range(4):
        with save(tmp_path, b"", f"env/data/{number}.bin").open("wb") as sparse:
            sparse.truncate(150 << 20)
    save(tmp_path, b'gpus = ["h100"]\r\n', "gpubin.toml")
    save(tmp_path, json.dumps(COMMANDS).encode(), "commands.json")
    save(tmp_path, SCRIPT.encode(), "script.py")

    ran = windows.python("script.py", cwd=tmp_path)
    assert ran.code == 0, ran.err
    results = json.loads(ran.out)
    assert results.pop("platform") == "win32"
    assert {name: each["code"] for name, each in results.items()} == dict.fromkeys(COMMANDS, 0) | {"check": 1}, ran.err
    for name in ("kernels", "check", "prune in place"):
        assert results[name]["answered"] and all(results[name]["answered"]), name
    assert pick(json.loads(results["kernels"]["out"])["rows"], "name", "target") == heavy.kernels()
    assert pick(json.loads(results["list"]["out"])["rows"], "target") == ["sm_80", "sm_90"]
    assert "h100 (9.0): native" in results["check"]["out"] and "big.so  (from demo 1.0)" in results["check"]["out"]
    assert pick(rows("list", tmp_path / "pruned.whl"), "target") == ["sm_90"]
    assert pick(rows("list", tmp_path / "copy"), "target") == ["sm_80"]
    pruned = tmp_path / "env/lib/big.so"
    assert pick(rows("list", pruned), "target") == ["sm_90"] * heavy.MODULES
    assert f"lib/big.so,{record_hash(pruned.read_bytes())}" in (tmp_path / "env/demo-1.0.dist-info/RECORD").read_text()
