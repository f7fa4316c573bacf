"""Whole commands, as a user runs them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mechinterp as mi
from benchmarks.harness import at_most, say
from mechinterp.store.tables import rows_as_csv


def command(*arguments):
    """Seconds in all, seconds to the first line of progress, and peak memory in GB."""
    start = time.perf_counter()
    line = [sys.executable, "-m", "mechinterp", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        marks = [time.perf_counter() - start for text in process.stderr if text.startswith("Synthesising")]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(line)}")
    return time.perf_counter() - start, min(marks, default=0), usage.ru_maxrss * 1024 / 1e9


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, items = Path(name), mi.items()
        at_most("--help", command("--help")[0], 1, " s")
        at_most("stimuli", command("stimuli")[0], 1, " s")
        for count, limit in (10_000, 5), (100_000, 50):
            rows = ((items[i % 180].id, items[i % 180].text, i // 180) for i in range(count))
            (folder / "t.csv").write_text(rows_as_csv(["item_id", "transcript", "seed"], rows))
            at_most(f"score, {count:,} transcripts", command("score", folder / "t.csv")[0], limit, " s")
        seconds, first, peak = command("run", "--out", folder / "demo")
        at_most("the quick demo study", seconds, 300, " s")
        at_most("its peak memory", peak, 4, " GB")
        say(f"  synthesis starts after {first:.1f} s")
        for stage in ("run", "analyze", "report"):
            say(f"  {stage} on the finished run: {command(stage, folder / 'demo')[0]:.1f} s")
