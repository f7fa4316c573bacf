"""Helpers for tests of run folders."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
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
