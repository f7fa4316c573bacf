"""The bundled models' full studies, and the judge against the true count in their tokens."""

from pathlib import Path

import mechinterp as mi
from benchmarks.harness import at_least, say
from mechinterp.analysis.gaps import gap_row
from mechinterp.analysis.selection import word_arms
from mechinterp.judge.counts import units_among
from mechinterp.method import DEFAULT
from mechinterp.report.terminal import run_text

ROOT = Path(__file__).parents[1]


def main():
    for name in ("demo", "demo-twin"):
        run = mi.run(ROOT / "capture" / f"{name}.toml", ROOT / "artifacts" / name)
        say(run_text(run.summary, run.results))
        made, model, rows = run.generated_takes(), mi.load(name), word_arms(run.takes, min_k=1)
        items = [run.items[item_id] for item_id in rows.item_id]
        spoken = (mi.true_words(model, made[take_id]) for take_id in rows.take_id)
        units = [units_among(words, item) for words, item in zip(spoken, items, strict=True)]
        true_count = [len(heard) for heard in units]
        in_tokens = rows.assign(exact=[tuple(u) == i.units for u, i in zip(units, items, strict=True)])
        say(f"Counted in the tokens: {gap_row(word_arms(in_tokens), DEFAULT)}")
        say(
            f"Count A equals the true count on {(rows.count_a == true_count).sum()} of {len(rows)} word takes"
        )
        error = (true_count - rows.k)[rows.family == "word_rep"]
        say(f"Repeated takes with too many copies: {(error > 0).sum()}; too few: {(error < 0).sum()}")
        at_least(
            "the judge's count equals the true count", 100 * (rows["count"] == true_count).mean(), 95, "%"
        )
        at_least("controls exact", 100 * rows.exact[rows.family == "control_word"].mean(), 90, "%")
