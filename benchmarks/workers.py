"""Two workers on two cores, against one worker on one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mechinterp as mi
from benchmarks.harness import at_least, say, timed

STUDY = """model = "demo-twin"
seeds = [5]
families = ["word_rep", "control_word"]
q_cells = "headline"
device = "cpu"
"""


def run(study, out, *workers):
    """Each worker is its cores, then its options."""
    line = [sys.executable, "-m", "mechinterp", "run", study, "--out", out]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(["taskset", "-c", cores, *line, *options], env=environment, **quiet)
        for cores, *options in workers
    ]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        raise SystemExit(f"Failed: {workers}")
    return mi.Run(out).takes[["take_id", "transcript", "count"]]


def main():
    first, second = map(str, sorted(os.sched_getaffinity(0))[:2])
    ways = {
        "two shards": [(first, "--shard", "1/2"), (second, "--shard", "2/2")],
        "Ray": [(f"{first},{second}", "--executor", "ray", "--workers", "2")],
    }
    with tempfile.TemporaryDirectory() as folder:
        (study := Path(folder, "s.toml")).write_text(STUDY)
        alone, takes = timed(lambda: run(study, f"{folder}/one", (first,)))
        say(f"{len(takes)} takes, one worker on one core: {alone:.0f} s")
        for name, workers in ways.items():
            seconds, theirs = timed(
                lambda name=name, workers=workers: run(study, f"{folder}/{name}", *workers)
            )
            at_least(f"{name} ({seconds:.0f} s; same takes: {takes.equals(theirs)})", alone / seconds, 1.7)
