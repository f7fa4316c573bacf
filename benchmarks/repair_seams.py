"""What each repair costs in sound, beside exact plain takes: python -m benchmarks.repair_seams [MODEL ...]

A seam is a rewind or a join. Nobody has listened: these are the model's and a recogniser's measures.
"""

import sys

import jiwer
import numpy as np
import pandas as pd
from scipy.stats import sem

import mechinterp as mi
from benchmarks.harness import say
from benchmarks.repair import HELD_OUT, budgets, is_right, texts_of, words
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.hearing import hear
from mechinterp.judge.loading import load_judge

_MOST_TEXTS = 16
_AROUND_S = 0.3  # on each side of a seam: about one word in all, so that every window holds one onset
_WINDOW_S, _QUIET, _PAUSE_S = 0.02, 0.03, 0.1  # a pause is 30 dB under the loudest window, for this long


def seams_of(take):
    rewinds = [x.made for piece in take.pieces for x in piece.forgettings]
    return rewinds or np.cumsum([piece.length for piece in take.pieces[:-1]]).tolist()


def surprise(model, take, seams):
    """Nats a frame around the seams, when the model reads the take as one utterance of the whole text."""
    costs = -mi.logits(model, take).log_softmax(1).cpu().numpy()[np.arange(len(take.frames)), take.frames]
    reach = round(_AROUND_S * model.frame_rate)
    return np.concatenate([costs[max(seam - reach, 0) : seam + reach] for seam in seams]).mean()


def pauses_and_speech(audio, rate):
    """Seconds of each, from the first sound to the last."""
    size = round(_WINDOW_S * rate)
    levels = np.sqrt((audio[: len(audio) // size * size].reshape(-1, size) ** 2).mean(1))
    loud = np.flatnonzero(levels > _QUIET * levels.max())
    gaps = (np.diff(loud) - 1) * _WINDOW_S
    return gaps[gaps >= _PAUSE_S].sum(), (loud[-1] - loud[0] + 1) * _WINDOW_S


def measures(model, judge, take, seams):
    audio, said = mi.render(model, take), words(take.text)
    pauses, seconds = pauses_and_speech(audio, model.sample_rate)
    heard = hear(judge, audio, model.sample_rate, HELD_OUT[0].item("", [said[3]])).transcript
    return {
        "nats a frame": surprise(model, take, seams),
        "seconds of pauses": pauses,
        "words a second": len(said) / seconds,
        "word errors, %": 100 * jiwer.wer(" ".join(said), " ".join(words(heard))),
    }


def main(*names):
    judge = load_judge(SMALL_JUDGE, "cpu")
    for name in names or ("demo", "demo-letters"):
        model, texts = mi.load(name), texts_of([1], [4, 5, 6], 24) + texts_of([2], [8], 10)
        ways = {"plain": None, "treadmill": "treadmill", "split": "split"}
        made = zip(
            *(mi.generate(model, texts, 0, budgets(model, texts), repair=x) for x in ways.values()),
            strict=True,
        )
        sets = [own for own in made if own[1].repair == "treadmill" and all(is_right(model, x) for x in own)]
        sets = [sets[i] for i in np.random.default_rng(0).permutation(len(sets))[:_MOST_TEXTS]]
        # A plain take has no seams, so it is read where the treadmill's are.
        tables = {
            way: pd.DataFrame(measures(model, judge, x[i], seams_of(x[i]) or seams_of(x[1])) for x in sets)
            for i, way in enumerate(ways)
        }
        say(f"{name}: {len(sets)} texts that all three said rightly. Differences are ± 2 standard errors")
        for column, plain in tables["plain"].items():
            changes = {way: tables[way][column] - plain for way in ("treadmill", "split")}
            cells = (f"{way} {x.mean():+.3f} ± {2 * sem(x):.3f}" for way, x in changes.items())
            say(f"  {column}: plain {plain.mean():.3f}; {'; '.join(cells)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
