"""Scoring a folder of clips, against the transformers speech recognition pipeline. Both load the model."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from transformers import pipeline

import mechinterp as mi
from benchmarks.harness import against, agree, command, isolated, measured, say
from benchmarks.limits import hearing_floor
from mechinterp.checkpoints.loading import quiet
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.counts import count_units
from mechinterp.judge.hearing import hear
from mechinterp.judge.loading import load_judge


def _judge_minutes(minutes):
    audio = 0.1 * np.random.default_rng(0).standard_normal(16_000 * 60 * minutes, np.float32)
    judge = load_judge(SMALL_JUDGE, "cpu")
    return measured(lambda: hear(judge, audio, 16_000, mi.items()[0]))


def _ours(folder):
    return measured(lambda: mi.score(folder, SMALL_JUDGE, device="cpu"))


def transcribed(paths, judge=SMALL_JUDGE):
    with quiet():
        listener = pipeline("automatic-speech-recognition", judge, device="cpu")
        return [listener(soundfile.read(path, dtype="float32")[0])["text"] for path in paths]


def _theirs(paths):
    return measured(lambda: transcribed(paths))


def same_count_a(items, transcripts, counts):
    """Not on every clip: we hear a long one in windows, and the pipeline hears it whole."""
    same = sum(
        count_units(*pair).count_a == count for *pair, count in zip(items, transcripts, counts, strict=True)
    )
    return f"Count A on {same} of {len(counts)} clips", same >= 0.9 * len(counts)


def compare(demo, items):
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, f"{item.id}.wav") for item in items]
        for path, audio in zip(paths, mi.speak(demo, [item.text for item in items], 3), strict=True):
            soundfile.write(path, audio, 16_000)
        ours, theirs = isolated(_ours, name), isolated(_theirs, paths)
        typed = command("score", name, "--judge", SMALL_JUDGE, "--device", "cpu")
    audio, counts = ours.result.duration_s.sum(), ours.result.set_index("item_id").count_a
    say(f"{len(items)} demo clips, {audio:.0f} s of audio: Python {ours}; command {typed}")
    against("the pipeline", theirs, ours, 2)
    agree(*same_count_a(items, theirs.result, counts[[item.id for item in items]]))
    agree(
        "Python's counts and the command's",
        pd.read_csv(io.StringIO(typed.result))["count"].equals(ours.result["count"]),
    )
    with quiet():
        say(
            "  at this machine's best, its products alone would take "
            f"{hearing_floor(SMALL_JUDGE, audio):.1f} s"
        )


def main():
    demo, words = mi.load("demo"), mi.items(families=["word_rep", "control_word"])
    for count in (4, 40):
        compare(demo, np.random.default_rng(count).choice(words, count, replace=False))
    for minutes in (1, 10):
        say(f"one clip of {minutes} minutes: {isolated(_judge_minutes, minutes)}")
