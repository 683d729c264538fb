"""What the scan tests share."""

import pyarrow.parquet as pq

from tests.support.builders import amd, cuda, hosts
from tests.support.cli import save


def mirror(folder, count=6):
    """Wheels for both vendors, each different from the others, and one with no GPU code."""
    for number in range(count):
        members = {"a/cuda.so": cuda.library(80, 90 + number), "a/hip.so": hosts.elf({".hip_fatbin": amd.ccob()})}
        save(folder, hosts.wheel(members), f"gpu{number}.whl")
    save(folder, hosts.wheel({"a.py": b"pass"}), "pure.whl")
    return folder


def table(folder, name):
    return sorted(pq.read_table(folder / name).to_pylist(), key=repr)


def tables(folder):
    return {path.name: table(folder, path.name) for path in folder.iterdir() if path.is_dir() and path.name[0] != "."}
