"""Judging a run's clips, against the transformers speech recognition pipeline."""

import numpy as np
from transformers import pipeline

import mechinterp as mi
from benchmarks.harness import at_least, isolated, say, timed
from mechinterp.compute.checkpoints import quiet
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.counts import count_units
from mechinterp.judge.hearing import hear, load_judge
from mechinterp.judge.pool import clip_mapper


def _judge_minutes(minutes):
    audio = 0.1 * np.random.default_rng(0).standard_normal(16_000 * 60 * minutes, np.float32)
    judge = load_judge(SMALL_JUDGE, "cpu")
    return timed(lambda: hear(judge, audio, 16_000, mi.items()[0]))[0]


def main():
    demo, judge = mi.load("demo"), load_judge(SMALL_JUDGE, "cpu")
    items = mi.items(families=["word_rep", "control_word"], templates=["t1", "t4"])
    clips = [mi.render(demo, take) for take in mi.generate(demo, [item.text for item in items])]
    with quiet():
        peer = pipeline("automatic-speech-recognition", SMALL_JUDGE, device="cpu")
    peer(clips[0]), hear(judge, clips[0], 16_000, items[0])

    def hear_all():
        with clip_mapper(judge) as each:
            return list(
                each(lambda pair: hear(judge, pair[0], 16_000, pair[1]), zip(clips, items, strict=True))
            )

    ours, heard = timed(hear_all)
    say(f"{len(clips)} demo clips, {sum(map(len, clips)) / 16_000:.0f} s of audio: ours {ours:.1f} s")
    for label, options in ("whole clips", {}), ("25 s chunks", {"chunk_length_s": 25}):
        with quiet():
            theirs, texts = timed(lambda options=options: [peer(clip, **options)["text"] for clip in clips])
        same = sum(
            count_units(item, text).count_a == count_units(item, mine["transcript"]).count_a
            for item, text, mine in zip(items, texts, heard, strict=True)
        )
        at_least(f"against the pipeline, {label} ({theirs:.1f} s; same Count A on {same})", theirs / ours, 2)
    for minutes in (1, 10):
        seconds, peak = isolated(_judge_minutes, minutes)
        say(f"one clip of {minutes} minutes: {seconds:.1f} s, {peak:.2f} GB")
