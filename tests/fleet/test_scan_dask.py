"""A real cluster of two worker processes, bound to 127.0.0.1 only."""

import contextlib
import json
import socket
from functools import partial

import pytest
from distributed import Client, LocalCluster

from gpubin import version
from gpubin.errors import ClusterError
from gpubin.fleet import executors
from tests.support.cli import pick, rows, run
from tests.support.scanning import mirror, table, tables


@contextlib.contextmanager
def private_cluster(workers):
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "processes": True}
    # With no dashboard the scheduler still serves HTTP, by default on every interface.
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, scheduler_kwargs=http, **options) as cluster,
        Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture(scope="module")
def client():
    with private_cluster(2) as connected:
        yield connected


def test_an_adaptive_cluster_starts_from_no_workers(tmp_path):
    source = mirror(tmp_path / "in", 1)
    with private_cluster(0) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="200ms", wait_count=100)
        result = run("scan", source, "-o", tmp_path / "out", "--scheduler", client.scheduler.address)
    assert result.code == 0, result.err
    assert set(pick(table(tmp_path / "out", "kernels"), "file")) == {str(source / "gpu0.whl")}


def test_a_worker_that_joins_later_is_checked(tmp_path, monkeypatch):
    with (
        private_cluster(1) as client,
        contextlib.closing(executors.Dask(client.scheduler.address, str(tmp_path))) as pool,
    ):
        monkeypatch.setattr(version, "__version__", "99.0")
        assert not pool.lost_worker(ImportError())
        client.cluster.scale(2)
        client.wait_for_workers(2, timeout=60)
        with pytest.raises(ClusterError, match="has gpubin version"):
            pool.lost_worker(ImportError())


def test_a_killed_worker_changes_no_row(client, tmp_path):
    source, died = mirror(tmp_path / "in", 12), tmp_path / "died"

    def die_once_on_an_input():
        import os
        import sys

        def hook(event, arguments):
            if event == "open" and str(arguments[0]).endswith("gpu5.whl") and not died.exists():
                died.touch()
                os.kill(os.getpid(), 9)

        sys.addaudithook(hook)

    client.run(die_once_on_an_input)
    result = run("scan", source, "-o", tmp_path / "dask", "--gpu=h100", "--scheduler", client.scheduler.address)
    assert (result.code, died.exists()) == (0, True), result.err
    assert run("scan", source, "-o", tmp_path / "local", "--gpu=h100").code == 0
    assert tables(tmp_path / "dask") == tables(tmp_path / "local")
    scanned = [
        {name: value for name, value in row.items() if name != "input"} for row in table(tmp_path / "dask", "kernels")
    ]
    listed = [row for file in source.iterdir() for row in rows("kernels", "--mix", "--occupancy", file)]
    expected = [{"blocks_per_sm": None, "waves_per_simd": None} | row for row in listed]
    scanned = [row | {"relocatable_copy": False} for row in scanned]
    canonical = partial(json.dumps, sort_keys=True)
    assert sorted(map(canonical, scanned)) == sorted(map(canonical, expected))
    assert len(expected) == 36


def test_an_input_that_kills_every_worker_costs_only_itself(client, tmp_path):
    source = mirror(tmp_path / "in", 2)
    deadly = (source / "gpu0.whl").rename(source / "deadly.whl")

    def die_on_the_input():
        import os
        import sys

        sys.addaudithook(lambda event, arguments: event == "open" and arguments[0] == str(deadly) and os._exit(9))

    client.wait_for_workers(2, timeout=60)
    client.register_worker_callbacks(die_on_the_input)
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0))
    assert run("scan", source, "-o", tmp_path / "out", "--scheduler", client.scheduler.address).code == 3
    assert pick(table(tmp_path / "out", "problems"), "file", "kind") == [(str(deadly), "crashed")]
    assert set(pick(table(tmp_path / "out", "kernels"), "file")) == {str(source / "gpu1.whl")}


def test_a_worker_with_another_version_is_an_error(client, tmp_path, monkeypatch):
    monkeypatch.setattr(version, "__version__", "99.0")
    result = run("scan", mirror(tmp_path / "in", 1), "-o", tmp_path / "out", "--scheduler", client.scheduler.address)
    assert result.code == 2
    assert "has gpubin version" in result.err
    assert table(tmp_path / "out", "inputs") == []


def test_an_unreachable_scheduler_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 1)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        result = run("scan", mirror(tmp_path / "in", 1), "-o", tmp_path / "out", "--scheduler", address)
    assert result.code == 2
    assert f"cannot reach a Dask scheduler at {address}" in result.err
