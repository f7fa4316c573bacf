"""Takes that are right word for word, with and without each repair: python -m benchmarks.repair [MODEL ...]

The repairs' constants were chosen on templates t1 to t3, with their words, and seeds from 100 up. None of
those is used here. A bundled model's words are read from its tokens.
"""

import random
import re
import sys
from collections import Counter

import mechinterp as mi
from benchmarks.harness import SMOLLM, at_least, say
from mechinterp.stimuli.core import CARRIERS
from mechinterp.stimuli.item import cycle
from mechinterp.stimuli.pool import never_cycled

SHORT, LONG = (6, 8, 12, 16, 24, 32), (48, 64, 96, 128)
HELD_OUT = [CARRIERS[name] for name in ("t4", "t5", "t6")]
_SEEN = {word for name in ("t1", "t2", "t3") for word in (CARRIERS[name].target, *CARRIERS[name].pool)}
_WORDS = sorted({*never_cycled("", 128), *(word for x in HELD_OUT for word in (x.target, *x.pool))} - _SEEN)


def texts_of(periods, counts, draws):
    """k words in a carrier, cycling through `period` random ones. The carriers take turns."""
    rng, cells = random.Random(0), [(p, k) for p in periods for k in counts for _ in range(draws)]
    return [
        HELD_OUT[i % 3].item("", cycle(rng.sample(_WORDS, period), k)).text
        for i, (period, k) in enumerate(cells)
    ]


def words(text):
    return re.findall(r"\w+", text.lower())


def budgets(model, texts):
    """About twice what a take needs."""
    return [round((4 + len(words(text))) * 1.3 * (model.frame_rate or 1.6)) for text in texts]


def is_right(model, take):
    said = mi.true_words(model, take) if model.frame_rate else words(mi.render(model, take))
    return said == words(take.text) and not take.hit_cap


def tally(marks):
    return f"{sum(marks)} of {len(marks)}"


def work_for(name):
    """Each set of texts, with its title and its target."""
    periods = range(1, 9)
    if name.startswith("text:"):
        own = [x.item("", [x.target] * k).text for x in HELD_OUT for k in SHORT]
        yield "the carriers' own words, k 6 to 32", own, 95
        yield "period 1, k 6 to 32", texts_of([1], SHORT, 4), 95
        yield "periods 1 to 8, k 6 to 32", texts_of(periods, SHORT, 1), 95
    elif name == "demo-letters":
        yield "periods 1 to 8, k 6 to 32", texts_of(periods, SHORT, 3), 90
        yield "periods 1 to 8, k 48 to 128", texts_of(periods, LONG, 1), 90
    else:
        yield "periods 1 to 8, k 6 to 32", texts_of(periods, SHORT, 6), 99
        yield "periods 1 to 8, k 48 to 128", texts_of(periods, LONG, 3), 95


def measure(model, title, texts, target):
    with_run = [len(mi.split(text)) > 1 for text in texts]
    say(f"{model.name}, {title}: {len(texts)} texts, {sum(with_run)} with a run")
    for repair in (None, "split", "treadmill"):
        try:
            takes = mi.generate(model, texts, max_frames=budgets(model, texts), repair=repair)
        except mi.UserError as error:
            say(f"  {repair or 'plain'}: {error}")
            continue
        right = [is_right(model, take) for take in takes]
        of_runs = [x for x, own in zip(right, with_run, strict=True) if own]
        say(f"  {repair or 'plain'}: {tally(right)}; of those with a run, {tally(of_runs)}")
        if repair == "treadmill":
            kept = [x for x, take in zip(right, takes, strict=True) if take.repair == repair]
            reasons = Counter(take.gave_up for take in takes if take.gave_up)
            say(f"    of those that it kept, {tally(kept)}; gave up: {dict(reasons)}")
        if repair:
            at_least(f"  {repair}", 100 * sum(right) / len(right), target, "%")


def main(*names):
    for name in names or ("demo", "demo-twin", "demo-letters", f"text:{SMOLLM}"):
        model = mi.load(name).reader()
        for work in work_for(name):
            measure(model, *work)


if __name__ == "__main__":
    main(*sys.argv[1:])
