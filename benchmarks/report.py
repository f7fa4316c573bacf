"""The quick demo study as a user runs it, then its report and figures, and a report of many takes."""

import os
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import mechinterp as mi
from benchmarks.harness import at_most, command, measured, say
from tests.runs import QUIET_CHROMIUM


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        study = command("run", "--out", run := folder / "demo")
        at_most("the quick demo study", study.seconds, 300, " s")
        at_most("its peak memory", study.gb, 4, " GB")
        say(f"  run on the finished folder: {command('run', run)}")
        shutil.rmtree(run / "figures")
        at_most("report, with every picture to draw", command("report", run).seconds, 20, " s")
        called = measured(lambda: mi.export_figures(run, folder / "a", ["pdf", "svg", "png"]))
        typed = command("figures", run, "--format", "pdf,svg,png", "--out", folder / "b")
        say(f"  figures, in three formats at two widths: Python {called}; command {typed}")
        many_takes(folder)


def many_takes(folder):
    """The finished run's takes, copied under 44 seeds."""
    run = mi.prepare(folder / "demo", seeds=list(range(44)), analyses=["behavior"])
    for kind in ("frames", run.plan.judges[run.study.judge].records):
        known = run.folder.records(kind)
        run.folder.add_records(
            kind, {take: known[f"{want.item.id}_s0"] for take, want in run.requests.items()}
        )
    for take, want in run.requests.items():
        if want.seed:
            os.link(run.folder.clip(f"{want.item.id}_s0"), run.folder.clip(take))
    first, again = (command("report", run.path) for _ in range(2))
    say(
        f"report of {len(run.requests):,} takes: {first}, then {again}; "
        f"{run.folder.report_path.stat().st_size / 1e6:.1f} MB"
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET_CHROMIUM
        ).new_page()
        at_most("opening it", measured(lambda: page.goto(run.folder.report_path.as_uri())).seconds, 2, " s")
        at_most("filtering it", measured(lambda: page.select_option("[name=k]", "32")).seconds, 0.2, " s")
