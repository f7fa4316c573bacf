"""Counting by sound on held-out words and voices, beside transcript matching and Whisper."""

import pandas as pd

from benchmarks.harness import at_least, at_most, say
from benchmarks.known_audio import DEVELOPMENT, HELD_OUT, KINDS, trials
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.by_sound import Bonus, spot_words
from mechinterp.judge.counts import count_units
from mechinterp.judge.loading import load_judge
from mechinterp.judge.normalise import words_of

WHISPER = "openai/whisper-tiny"
METHODS = ["by sound", "transcript", "whisper"]


def development_grid(judge, whisper):
    """Errors of each kind for some constants. The constants in use came from this table alone."""
    heard = [(trial, judge.posteriors(trial.audio)) for trial in trials(DEVELOPMENT, whisper, [])]
    rows = []
    for bonus in [Bonus(0, 1), Bonus(0, 2), Bonus(0, 3), Bonus(2, 1), Bonus(4, 1), Bonus(6, 1), Bonus(9, 0)]:
        for trial, posteriors in heard:
            spots = spot_words(posteriors, judge.alphabet, words_of(trial.item.text), bonus)
            count = sum(spot.word == trial.item.target for spot in spots)
            rows.append((bonus.per_word, bonus.per_letter, trial.kind, count != trial.true_count))
    table = pd.DataFrame(rows, columns=["per word", "per letter", "kind", "errors"])
    say(table.pivot_table("errors", ["per word", "per letter"], "kind", "sum").to_string())


def held_out(judge, whisper):
    rows, unsayable = [], []
    for trial in trials(HELD_OUT, whisper, unsayable):
        transcript, words = judge.hear(trial.audio, trial.item)
        counts = count_units(trial.item, transcript, [word.word for word in words])
        other = count_units(trial.item, whisper.hear(trial.audio, trial.item)[0]).count
        rows.append(
            (
                trial.voice,
                trial.kind,
                trial.item.target,
                trial.true_count,
                counts.count,
                counts.count_a,
                other,
            )
        )
    table = pd.DataFrame(rows, columns=["voice", "kind", "word", "k", *METHODS])
    right = table.assign(**{method: table[method] == table.k for method in METHODS}, trials=1)
    present, absent = right[right.kind.isin(KINDS)], right[~right.kind.isin(KINDS)]
    for by in ("kind", "voice", "k"):
        say(f"Counted exactly\n{present.groupby(by)[['trials', *METHODS]].sum()}")
    say(f"Rightly not heard\n{absent.groupby('kind')[['trials', *METHODS]].sum()}")
    say(f"Errors by sound\n{table[table['by sound'] != table.k].to_string(index=False)}")
    say(f"Never said clearly, so not spliced: {', '.join(unsayable)}")
    at_least("counted exactly", 100 * present["by sound"].mean(), 99, "%")
    at_most(
        "absent words heard, homophones apart",
        100 - 100 * absent["by sound"][absent.kind != "same sound"].mean(),
        1,
        "%",
    )


def main():
    judge, whisper = load_judge(SMALL_JUDGE), load_judge(WHISPER)
    held_out(judge, whisper)
    development_grid(judge, whisper)
