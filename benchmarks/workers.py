"""Two workers on two cores, against one worker on one."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import mechinterp as mi
from benchmarks.harness import Measure, against, agree, say
from benchmarks.study import ARMS, TWELVE
from tests.runs import write_study


def _memory_gb():
    """Of every process that this one has started, with shared pages counted in each."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e9


def run(study, out, *workers):
    """Each worker is its cores, then its options."""
    line = [sys.executable, "-m", "mechinterp", "run", study, "--out", out]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment, start, peak = os.environ | {"OMP_NUM_THREADS": "1"}, time.perf_counter(), 0
    processes = [
        subprocess.Popen(["taskset", "-c", cores, *line, *options], env=environment, **quiet)
        for cores, *options in workers
    ]
    for process in processes:
        while process.poll() is None:
            peak = max(peak, _memory_gb())
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    if any(process.returncode for process in processes):
        raise SystemExit(f"Failed: {workers}")
    return Measure(time.perf_counter() - start, peak, mi.Run(out).takes[["take_id", "transcript", "count"]])


def main():
    first, second = map(str, sorted(os.sched_getaffinity(0))[:2])
    ways = {
        "two shards": [(first, "--shard", "1/2"), (second, "--shard", "2/2")],
        "Ray": [(f"{first},{second}", "--executor", "ray", "--workers", "2")],
    }
    for size in TWELVE, {}:
        with tempfile.TemporaryDirectory() as folder:
            study = write_study(Path(folder, "s.toml"), {"model": "demo-twin"} | ARMS | size)
            alone = run(study, f"{folder}/one", (first,))
            for name, workers in ways.items():
                say(
                    f"{len(alone.result)} takes, {name}: "
                    f"{(together := run(study, f'{folder}/{name}', *workers))}"
                )
                against("one worker on one core", alone, together, 1.7)
                agree("takes", alone.result.equals(together.result))
