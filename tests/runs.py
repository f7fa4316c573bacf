"""Helpers for tests of run folders."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import soundfile

import mechinterp as mi

SMALL = {
    "model": "demo",
    "seeds": [0],
    "families": ["word_rep", "control_word"],
    "templates": ["t1", "t3", "t4"],
    "counts": [2, 4, 6, 16],
    "q_cells": "headline",
}


def write_study(path, settings):
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items() if not isinstance(value, dict)]
    lines += [f"sampling.{key} = {value}" for key, value in settings.get("sampling", {}).items()]
    path.write_text("\n".join(lines))
    return path


def work_files(folder):
    """When each piece of finished work was written."""
    kinds = ("frames", "audio", "heard", "states", "maps")
    return {p: p.stat().st_mtime_ns for kind in kinds for p in (folder / kind).rglob("[!.]*") if p.is_file()}


def assert_same_run(first, second):
    pd.testing.assert_frame_equal(mi.Run(first).takes, mi.Run(second).takes)
    with mi.open_states(first) as ours, mi.open_states(second) as theirs:
        assert set(ours) == set(theirs)
        for take_id in ours:
            np.testing.assert_allclose(ours[take_id].hidden, theirs[take_id].hidden, atol=1e-4)


FLOW_WORDS = ["very", "big", "dog", "blue", "field", "far", "quick", "light"]
_FLOW_RECIPE = """
data = "train.csv"
[model]
layout = [0, 1, 1, 2]
width = 32
heads = 2
head_width = 8
text_width = 16
text_blocks = 1
text = "stretched"
features = "compact"
plain_text = true
[training]
updates = 8
batch_frames = 120
batches_per_update = 2
join = [1, 3]
learning_rate = 0.01
muon_rate = 0.02
warmup = 1
ema_every = 1
checkpoint_every = 4
"""


def write_flow_recipe(folder, say):
    for word in FLOW_WORDS:
        soundfile.write(folder / f"{word}.flac", say([word]), 16_000)
    (folder / "train.csv").write_text(
        "audio,text\n" + "".join(f"{word}.flac,{word}\n" for word in FLOW_WORDS)
    )
    (folder / "tiny.toml").write_text(_FLOW_RECIPE)
    return folder / "tiny.toml"


def start(*arguments):
    """The command line in a process of its own, on one thread."""
    return subprocess.Popen(
        [sys.executable, "-m", "mechinterp", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    )


QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--mute-audio",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextmanager
def no_room_past(size):
    """The system itself refuses to grow any file past `size`, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def assert_consistent(folder):
    """Every count, rate and gap in a run's files and report, worked out again from takes.csv alone."""
    takes = pd.read_csv(folder / "takes.csv", index_col="take_id")
    tables = {path.stem: pd.read_csv(path) for path in folder.glob("results/*.csv")}
    summary, page = (
        json.loads((folder / "results/summary.json").read_text()),
        (folder / "report.html").read_text(),
    )
    method, headline = summary["method"], summary["behavior"]
    error, failed = takes["count"] - takes.expected, takes.hit_cap | takes.degenerate
    assert (error[takes.exact | (takes.outcome == "correct")] == 0).all()
    assert (error[takes.outcome == "overcount"] > 0).all() and (
        error[takes.outcome == "undercount"] < 0
    ).all()
    if method == "default":
        assert takes.exact.equals(takes.outcome == "correct")
        copies = pd.read_csv(folder / "copies.csv").groupby("take_id").size()
        assert copies.to_dict() == takes["count"][takes["count"] > 0].to_dict()

    kept = takes[~failed] if method == "paper" else takes
    arms = kept[kept.k >= 6].groupby("family").exact.agg(["sum", "size", "mean"])
    cells = [*arms.loc["word_rep", ["sum", "size"]], *arms.loc["control_word", ["sum", "size"]]]
    gap = pytest.approx(100 * (arms["mean"].control_word - arms["mean"].word_rep))
    assert [
        headline[name] for name in ("repeated_exact", "repeated_n", "control_exact", "control_n")
    ] == cells
    assert "{:.0f} of {:.0f} repeated takes and {:.0f} of {:.0f} controls".format(*cells) in page
    assert (headline["hit_cap"], headline["takes"]) == (takes.hit_cap.sum(), len(takes))
    assert headline["gap"] == gap
    for name in ("gaps", "rules"):
        gaps = tables[name].groupby("method").gap.first()
        assert (gaps[method], gaps["paper"]) == (gap, pytest.approx(headline["paper_gap"]))
    exclusions = tables["exclusions"].dropna()
    assert exclusions.gap_if_applied.where(exclusions.applied, exclusions.gap_if_lifted).tolist() == [gap] * 4
    rates = kept.groupby(["family", "k"]).agg(
        n=("exact", "size"), exact=("exact", "sum"), median_count=("count", "median")
    )
    pd.testing.assert_frame_equal(tables["behavior"].set_index(["family", "k"])[rates.columns], rates)
    assert (
        tables["outcomes"].set_index(["family", "outcome"]).n.to_dict()
        == takes.groupby(["family", "outcome"]).size().to_dict()
    )
    for name, table in tables.items():
        for column in {"outcome", "count", "k", "frames"} & set(table) if "take_id" in table else ():
            assert table[column].tolist() == takes[column][table.take_id].tolist(), (name, column)

    shown = (
        pd.DataFrame(json.loads(re.search(r'id="take-data">(.*?)</script>', page)[1]))
        .set_index("id")
        .loc[takes.index]
    )
    assert (shown["count"].tolist(), (shown.outcome == "exact").tolist()) == (
        takes["count"].tolist(),
        takes.exact.tolist(),
    )
    assert (error[shown.outcome == "too many"] > 0).all() and (error[shown.outcome == "too few"] < 0).all()
