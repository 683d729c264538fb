"""`find` among three releases of torch, on an index on this machine. It needs 10 GB for them."""

import os
import sys

from benchmarks.timing import GPUBIN, Row, measure, time_within
from tests.support import corpus
from tests.support.index import Index

QUESTIONS = {"1080ti": "2.7.1", "a100 --driver 570": "2.10.0", "rtx5090": "2.14.1"}


def torch_find(runs, scratch):
    """Each question starts with an empty cache, so there is one run of each."""
    folder = corpus.torch_releases()
    ours = [f"-u{name}" for name in os.environ if name.startswith("PIP_")] + [f"PIP_CONFIG_FILE={os.devnull}"]
    for number, (question, version) in enumerate(QUESTIONS.items()):
        with Index(folder, "json" if number % 2 else "html") as index:
            start = ["env", *ours, f"PIP_INDEX_URL={index.url}", f"GPUBIN_CACHE_DIR={scratch / version}"]
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-cache-dir", "--target=site"]
            theirs = measure([*start, *pip, f"torch=={version}"])
            index.sent.clear()
            expect = f'"$@" | grep -x "  pip install torch=={version}"'
            command = [*start, "sh", "-c", expect, "sh", GPUBIN, "find", "torch", "--gpu", *question.split()]
            first, work = measure(command), f"`find torch --gpu {question}`"
            sent = index.sent_of_wheels()
            yield time_within(work, f"`pip install torch=={version}`", first, theirs, 2)
            memory = f"{first.megabytes:.0f} MB"
            yield Row("Its memory", "", memory, "", "", "under 500 MB", first.megabytes < 500)
            for name in (name for name in sent if name.startswith("torch-") and version not in name):
                size = (folder / name).stat().st_size
                cells = f"{sent[name] / 1e6:.0f} MB", f"{size / 1e6:.0f} MB", f"{sent[name] / size:.1%}"
                yield Row(f"Ruling out {name.split('-')[1]}", "Its wheel", *cells, "10%", sent[name] <= size / 10)
            index.sent.clear()
            again = measure(command)
            cells = f"{again.seconds:.1f} s", f"{first.seconds:.1f} s, {sum(sent.values()) / 1e9:.2f} GB"
            fetched = sum(index.sent_of_wheels().values())
            yield Row("The same again", "The first time", *cells, f"{fetched} bytes", "no wheel", not fetched)


BENCHMARKS = {"torch-find": torch_find}
