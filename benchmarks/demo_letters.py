"""`demo-letters` on the word items, counted in its tokens, and the judge against those on a sample."""

import numpy as np
import pandas as pd
from rapidfuzz.distance import Levenshtein

import mechinterp as mi
from benchmarks.harness import at_least, say
from mechinterp.analysis.gaps import gap_row
from mechinterp.analysis.selection import word_arms
from mechinterp.backbones.demo.codec import SILENCE
from mechinterp.judge.counts import count_units, units_among
from mechinterp.judge.hearing import hear
from mechinterp.judge.loading import load_judge
from mechinterp.judge.normalise import words_of
from mechinterp.method import DEFAULT
from mechinterp.runs.planning import frame_budget
from mechinterp.runs.settings import Study

SEEDS, JUDGED = (0, 1, 2), 40


def counted(model, items):
    """A row for each take, made as a study would make it."""
    budgets = [frame_budget(Study(model=model.name), model, x, model.prompt(x.text)) for x in items]
    takes = mi.generate(model, [item.text for item in items], SEEDS, max_frames=budgets)
    rows = []
    for item, take in zip((item for item in items for _ in SEEDS), takes, strict=True):
        words = mi.true_words(model, take)
        units = units_among(words, item)
        rows.append(
            {name: getattr(item, name) for name in ("set", "family", "template", "k")}
            | {"model": model.name, "item": item, "take": take, "seed": take.seed, "count": len(units)}
            | {"exact": tuple(units) == item.units, "verbatim": words == list(words_of(item.text))}
        )
    return pd.DataFrame(rows)


def say_counts(rows):
    say(f"Counted in the tokens: {gap_row(word_arms(rows), DEFAULT)}")
    error = (rows["count"] - rows.k)[rows.family == "word_rep"]
    say(f"Repeated takes with too many copies: {(error > 0).sum()}; too few: {(error < 0).sum()}")
    say(rows.groupby(["family", "k"]).exact.agg(["sum", "size"]).unstack().to_string())
    controls = rows[rows.family == "control_word"]
    say(f"Controls word for word, by k: {controls.groupby('k').verbatim.sum().to_dict()}")
    at_least("controls word for word", 100 * controls.verbatim.mean(), 90, "%")


def say_reading(model):
    """Texts in which no word comes twice."""
    rng = np.random.default_rng(1)
    for length, number in (10, 40), (20, 40), (45, 40), (144, 6):
        texts = [rng.choice(list(model.lexicon.renditions), length, False).tolist() for _ in range(number)]
        takes = mi.generate(model, [" ".join(words) + "." for words in texts], 0, max_frames=25 * length)
        errors = np.array(
            [Levenshtein.distance(mi.true_words(model, x), y) for x, y in zip(takes, texts, strict=True)]
        )
        right, wrong = (errors == 0).sum(), errors.mean() / length
        say(f"{length} random words: {right} of {number} word for word, {wrong:.1%} word errors")


def say_timing(model, rows):
    right = rows[rows.verbatim & (rows.family == "control_word")]
    frames = right["take"].map(lambda take: len(take.frames))
    relative = frames / frames.groupby([right.template, right.k]).transform("mean")
    say(f"Length against the mean of the same text: {relative.quantile([0.05, 0.95]).round(2).tolist()}")
    pauses = sum(((x.frames[:-1] == SILENCE) & (x.frames[1:] != SILENCE)).sum() for x in right["take"])
    gaps = sum(len(words_of(item.text)) - 1 for item in right["item"])
    say(f"Pauses: {pauses / gaps:.1%} of the gaps between words")


def heard_counts(model, rows):
    judge = load_judge(model.default_judge, "cpu")
    for item, take in zip(rows["item"], rows["take"], strict=True):
        hearing = hear(judge, mi.render(model, take), model.sample_rate, item)
        yield count_units(item, hearing.transcript, [word for word, *_ in hearing.words or ()]).count


def main():
    model = mi.load("demo-letters")
    rows = counted(model, mi.items(families=["word_rep", "control_word"]))
    say_counts(rows)
    say_timing(model, rows)
    say_reading(model)
    sample = rows.sample(JUDGED, random_state=0)
    agreed = sample["count"] == list(heard_counts(model, sample))
    at_least(f"the judge's count equals the true count, on {JUDGED} takes", 100 * agreed.mean(), 95, "%")
