"""A repair's time for each frame, its takes alone and in a batch, and the time to split a long text."""

import sys
import time
from statistics import median

import numpy as np

import mechinterp as mi
from benchmarks.harness import agree, at_most, say
from benchmarks.repair import SHORT, budgets, texts_of

_ROUNDS = 5


def cpu_seconds(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def main(name="demo"):
    model, texts = mi.load(name).reader(), texts_of([1], SHORT, 9)
    mi.generate(model, texts[0], repair="treadmill")  # which calibrates
    costs, made = {None: [], "treadmill": [], "split": []}, {}
    for repair in [*costs] * _ROUNDS:
        made[repair], seconds = cpu_seconds(
            mi.generate, model, texts, 0, budgets(model, texts), repair=repair
        )
        costs[repair].append(seconds / sum(len(take.frames) for take in made[repair]))
    say(f"{name}, {len(texts)} texts of one word 6 to 32 times: {1e6 * median(costs[None]):.0f} µs a frame")
    ratios = {repair: np.divide(costs[repair], costs[None]) for repair in ("treadmill", "split")}
    say("  " + "; ".join(f"{repair} {x.min():.2f} to {x.max():.2f}x" for repair, x in ratios.items()))
    at_most(f"the treadmill's CPU time a frame, median of {_ROUNDS}", median(ratios["treadmill"]), 1.15)
    some = made["treadmill"][::5]
    alone = (mi.generate(model, x.text, 0, budgets(model, [x.text]), repair="treadmill")[0] for x in some)
    same = (np.array_equal(x.frames, y.frames) for x, y in zip(some, alone, strict=True))
    agree(f"{len(some)} takes alone and in the batch", all(same))
    for count in (10_000, 100_000):
        text = "very " * (count // 2) + "".join(f"w{i} no no no no " for i in range(count // 10))
        say(f"  splitting {count:,} words: {cpu_seconds(mi.split, text)[1]:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
