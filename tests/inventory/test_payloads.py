"""Decode tasks give the same results wherever they run."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import gpubin
from gpubin.inventory import payloads
from gpubin.inventory.objects import entry_of
from gpubin.iterables import grouped
from gpubin.model import Detail
from tests.support.builders import cuda, hosts
from tests.support.builders.raw import noise
from tests.support.cli import SAMPLES, save

READ = partial(payloads.contents, Detail(params=True, code_hash=True))


def tasks_of(binary):
    sharing = grouped(map(entry_of, binary.objects()), lambda entry: entry.stream).values()
    return [payloads.DecodeTask([(entry, READ) for entry in entries], gpubin.Limits()) for entries in sharing]


def test_threads_and_spawned_processes_agree(tmp_path):
    faulty = cuda.fatbin(cuda.entry(sm=90, codec="zstd", stored=noise(200)), cuda.entry(cuda.cubin(80), sm=86))
    # A member this large is unpacked to a nameless file; a small one stays in memory.
    large = hosts.elf({".rodata": bytes(5 << 20), ".nv_fatbin": faulty})
    wheel = save(tmp_path, hosts.wheel({"small.so": cuda.library(80, 90), "large.so": large}), "demo.whl")
    with gpubin.open([wheel, SAMPLES / "amd/devz22.hipfb", SAMPLES / "cuda/concat_size.fatbin"]) as binary:
        tasks = tasks_of(binary)
        with ThreadPoolExecutor(2) as pool:
            threaded = list(pool.map(payloads.decode, tasks))
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            assert list(pool.map(payloads.decode, tasks)) == threaded
        assert binary.problems == []
    outcomes = [decoded for task in threaded for decoded in task]
    assert [kernel.name for decoded in outcomes[:2] for kernel in decoded.result.kernels] == ["add_one"] * 2
    problems = [(problem.location.member, problem.kind) for decoded in outcomes for problem in decoded.problems]
    assert problems == [("large.so", "damaged"), ("large.so", "mismatch")]
    assert any(len(task.steps) > 1 for task in tasks)


def test_a_task_names_its_file_and_notices_a_change(tmp_path):
    path = save(tmp_path, cuda.cubin(80, [cuda.Function(code=noise(100_000))]))
    with gpubin.open(path) as binary:
        [sent] = map(pickle.dumps, tasks_of(binary))
    assert len(sent) < 2000
    assert payloads.decode(pickle.loads(sent))[0].result.kernels[0].code_bytes == 100_000
    path.write_bytes(b"shorter")
    assert "changed while it was being read" in payloads.decode(pickle.loads(sent))[0].failure.message
