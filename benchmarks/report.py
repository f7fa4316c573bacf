"""Whole commands, as a user runs them."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import mechinterp as mi
from benchmarks.harness import at_most, say, timed
from mechinterp.store.tables import rows_as_csv
from tests.runs import QUIET_CHROMIUM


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
        for stage in ("run", "analyze"):
            say(f"  {stage} on the finished run: {command(stage, folder / 'demo')[0]:.1f} s")
        shutil.rmtree(folder / "demo" / "figures")
        at_most("report, with every picture to draw", command("report", folder / "demo")[0], 20, " s")
        exporting = command(
            "figures", folder / "demo", "--format", "pdf,svg,png", "--out", folder / "figures"
        )[0]
        say(f"  figures, in three formats at two widths: {exporting:.1f} s")
        at_most("models", command("models")[0], 1, " s")
        at_most("doctor demo", command("doctor", "demo")[0], 60, " s")
        many_takes(folder)


def many_takes(folder):
    """The finished run's takes, copied under 44 seeds."""
    run = mi.prepare(folder / "demo", seeds=list(range(44)), analyses=["behavior"])
    for kind in ("frames", run.plan["judges"][run.study.judge]["records"]):
        known = run.folder.records(kind)
        run.folder.add_records(kind, {take: known[f"{want.item.id}_s0"] for take, want in run.wanted.items()})
    for take, want in run.wanted.items():
        if want.seed:
            os.link(run.folder.clip(f"{want.item.id}_s0"), run.folder.clip(take))
    first, again = (command("report", run.path)[0] for _ in range(2))
    say(
        f"report of {len(run.wanted):,} takes: {first:.0f} s, then {again:.0f} s; "
        f"{run.folder.report_path.stat().st_size / 1e6:.1f} MB"
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET_CHROMIUM
        ).new_page()
        at_most("opening it", timed(lambda: page.goto(run.folder.report_path.as_uri()))[0], 2, " s")
        at_most("filtering it", timed(lambda: page.select_option("[name=k]", "32"))[0], 0.2, " s")
