"""Sampling, training, evaluating and diagnosing flow models, against F5-TTS on random weights.

F5_PYTHON names a Python that has f5-tts. Sampling runs on a GPU if there is one, and the rest on the CPU.
"""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch

import mechinterp as mi
from benchmarks.harness import Measure, against, agree, command, in_python, isolated, measured, say
from mechinterp.flow.evaluation.diagnose import STEPS
from mechinterp.flow.evaluation.trials import Trials, cases_for
from mechinterp.judge import SMALL_JUDGE
from tests import released

F5_SMALL = {"dim": 768, "depth": 18, "heads": 12, "ff_mult": 2, "text_dim": 512, "conv_layers": 4}
NARROW = {"dim": 384, "depth": 4, "heads": 6, "ff_mult": 2, "text_dim": 256, "conv_layers": 2}
ON_GPU = torch.cuda.is_available()
RECIPE = """data = "list.csv"
[model]
layout = [0, 1, 2, 3]
width = 384
heads = 6
text_width = 256
text_blocks = 2
[training]
updates = {updates}
batch_clips = {clips}
batches_per_update = 1
learning_rate = {rate}
warmup = 0
"""


@contextmanager
def after_upstream(task, sentences, **job):
    """A folder with a list and a checkpoint, and F5-TTS's measure of the task on them."""
    rng = np.random.default_rng(sentences)
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        soundfile.write(folder / "prompt.wav", 3 * released.voice(), 24_000)  # so loud that it needs no gain
        for number, seconds in enumerate(rng.uniform(2, 5, sentences)):
            soundfile.write(folder / f"{number}.wav", released.voice(seconds=seconds), 24_000)
            text = " ".join(rng.choice(["the", "dog", "was", "very", "big"], round(3 * seconds)))
            rows.append(
                {"audio": f"{number}.wav", "text": text, "prompt_audio": "prompt.wav", "prompt_text": "hi."}
            )
        pd.DataFrame(rows).to_csv(folder / "list.csv", index=False)
        (folder / "job.json").write_text(json.dumps(job))
        hidden = [] if task == "sampling" else ["env", "CUDA_VISIBLE_DEVICES="]
        yield (
            folder,
            Measure(*in_python([*hidden, os.environ["F5_PYTHON"]], "benchmarks.flow_upstream", task, folder)),
        )


def _called(name, arguments, options):
    function = getattr(mi, name)
    return measured(lambda: function(*arguments, device="cpu", **options))


def _compared(label, ours, typed, theirs):
    say(f"{label}: Python {ours}; command {typed}")
    against("F5-TTS in a script", theirs, ours, 2)
    return ours.result


def _our_sampling(folder, steps):
    model = mi.load(f"f5:{folder}")
    trials = Trials("", model, cases_for({"": ""}, folder / "list.csv", None, None), None, True)
    said = [trials.utterance(place, 0) for place in range(len(trials.cases))]
    next(model.flow.generate(said[:1], model.sampling.updated(steps=1)))
    ours = measured(lambda: list(model.flow.generate(said, model.sampling.updated(steps=steps))))
    made = {place: features[-1].tolist() for batch in ours.result for place, features in batch.items()}
    return ours._replace(result=[made[place] for place in range(len(said))])


def sampling(sentences, steps):
    with after_upstream("sampling", sentences, shape=F5_SMALL, steps=steps) as (folder, theirs):
        ours = isolated(_our_sampling, folder, steps)
    say(f"sampling F5-TTS Small, {sentences} sentences of {steps} steps: {ours}")
    against("F5-TTS", theirs, ours, 2 if ON_GPU else 1)
    if not ON_GPU:  # there F5-TTS draws its noise on the device
        agree("last frames, within 0.01", np.allclose(ours.result, theirs.result, atol=1e-2))


def training(updates):
    job = {"updates": updates, "clips": 4, "rate": 1e-4}
    with after_upstream("training", 24, shape=NARROW, **job) as (folder, theirs):
        (recipe := folder / "recipe.toml").write_text(RECIPE.format(**job))
        ours = isolated(_called, "train_flow", (recipe, folder / "a"), {})
        typed = command("flow", "train", recipe, "--out", folder / "b", "--device", "cpu")
        _compared(f"training, {updates} updates", ours, typed, theirs)
        first, second = (pd.read_csv(folder / x / "loss.csv").loss for x in "ab")
    agree("Python's losses and the command's", np.allclose(first, second))
    agree(
        f"mean losses, {first.mean():.2f} and {theirs.result:.2f}, within 10%",
        abs(first.mean() / theirs.result - 1) < 0.1,
    )


def _both_ways(function, folder, typed, **options):
    given = (f"f5:{folder}", folder / "list.csv", folder / "a")
    line = given[0], "--list", given[1], "--out", folder / "b", "--true-duration", "--device", "cpu"
    ours = isolated(_called, function, given, options | {"true_duration": True})
    return ours, command("flow", typed[0], *line, *typed[1:])


def evaluation(sentences):
    with after_upstream("evaluation", sentences, shape=NARROW, steps=32, judge=SMALL_JUDGE) as (
        folder,
        theirs,
    ):
        typed = "evaluate", "--steps", 32, "--seed", 0, "--judge", SMALL_JUDGE
        both = _both_ways("evaluate_flow", folder, typed, steps=32, seeds=0, judge=SMALL_JUDGE)
        clips = _compared(f"evaluating {sentences} sentences", *both, theirs).tables["flow_clips"]
        gaps = [
            np.abs(
                soundfile.read(folder / "a" / clip)[0] - soundfile.read(folder / f"upstream-{number}.flac")[0]
            ).max()
            for number, clip in enumerate(clips["clip"][clips.steps == 32])
        ]
    agree(f"clips, within {max(gaps):.0e}", max(gaps) < 1e-2)


def diagnosis(sentences):
    with after_upstream("diagnosis", sentences, shape=NARROW, steps=STEPS) as (folder, theirs):
        both = _both_ways("diagnose_flow", folder, ("diagnose", "--no-removal"), removal=False)
    updates = _compared(f"diagnosing {sentences} sentences", *both, theirs).tables["flow_updates"]
    agree(
        "relative updates, within 0.1%",
        np.allclose(updates.groupby("call").relative_update.mean(), theirs.result, 1e-3),
    )


def has_upstream():
    if "F5_PYTHON" not in os.environ:
        say("flow: skipped, since F5_PYTHON names no Python with f5-tts")
    return "F5_PYTHON" in os.environ


def main():
    for scale in (1, 10) if has_upstream() else ():
        sampling(2 * scale, 32 if ON_GPU else 2)
        training(12 * scale)
        evaluation(3 * scale)
        diagnosis(3 * scale)
