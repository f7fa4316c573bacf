"""Peak memory of each analysis of states on a 20 GB capture. Needs that much free disk."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import mechinterp as mi
from benchmarks.harness import at_most, isolated, measured, say
from mechinterp.experiments.flatness.correlation import flatness_analysis
from mechinterp.experiments.flatness.pointing import pointing
from mechinterp.experiments.probe.word_arms import count_probes
from mechinterp.experiments.rank import capacity
from mechinterp.store.states import writing_states
from tests.synthetic import ITEMS, table, take, word_spans

LAYERS, WIDTH, HEADS = list(range(0, 32, 2)), 4096, 32
ATTENTION_LAYERS = [0, 10, 21, 31]


def write_capture(folder):
    rng = np.random.default_rng(0)
    items = mi.items(families=["word_rep", "control_word"], counts=[2, 3, 4, 6, 8, 12, 16, 24, 32])
    takes = table([take(i, exact=rng.random() < 0.6) for i in items]).assign(
        frames=[250 + 38 * i.k for i in items]
    )
    noise, copies = rng.standard_normal((len(LAYERS), 2000, WIDTH), np.float32), []
    for item, row in zip(items, takes.itertuples(), strict=True):
        spans, start = word_spans(item.text), rng.integers(2000 - row.frames)
        attention = rng.random((len(ATTENTION_LAYERS), HEADS, row.frames, len(spans)), np.float32)
        with writing_states(
            folder / f"{item.id}.h5", layers=LAYERS, attention_layers=ATTENTION_LAYERS
        ) as writer:
            frames = rng.integers(1000, size=row.frames)
            writer.add(
                mi.Take(row.take_id, item.text, frames),
                spans,
                noise[:, start : start + row.frames],
                attention,
            )
        copies += [(row.take_id, m + 1, 80 + 38 * m, 110 + 38 * m) for m in range(item.k)]
    return takes, pd.DataFrame(copies, columns=["take_id", "copy", "first_frame", "last_frame"])


def analyse(name, folder, takes, copies):
    with mi.open_states(folder) as states:
        analyses = {
            "rank": lambda: capacity(takes, states),
            "probes": lambda: count_probes(takes, states, copies),
            "attention": lambda: (
                flatness_analysis(takes, states, ITEMS),
                pointing(takes, states, ITEMS, copies),
            ),
        }
        return measured(analyses[name])[:2]


def main():
    with tempfile.TemporaryDirectory() as name:
        tables = write_capture(folder := Path(name))
        say(f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.1f} GB of states")
        for analysis in ("rank", "probes", "attention"):
            seconds, peak = isolated(analyse, analysis, folder, *tables)
            at_most(f"{analysis} ({seconds:.0f} s)", peak, 2, " GB")
