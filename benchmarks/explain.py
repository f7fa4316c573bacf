"""Whether `explain` is right: its dial and exit decision by true counts, and random weights."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import mechinterp as mi
from benchmarks.harness import SMOLLM, at_least, at_most, command, say
from mechinterp.experiments.circuit.dials import Dial
from mechinterp.experiments.circuit.sentences import searched_and_held_out
from mechinterp.experiments.circuit.verdict import KEYS, SAID, is_shown
from mechinterp.runs.paired import PairedTakes
from tests import tiny

SEEDS, ASKS, TRIALS = range(10, 18), (-3, -1, 1, 3), 20
SMALL = {"seeds": [0], "templates": ["t1"], "counts": [2], "analyses": ["behavior"]}


def true_counts(sentence, conditions, seeds=SEEDS):
    """[condition, seed], in free generation, up to the most that the exit decision can show."""
    model, item, most = sentence.model, sentence.item, len(sentence.decision.cuts) + 1
    edits = [
        replace(edit, take=row * len(seeds) + i)
        for row, each in enumerate(conditions)
        for edit in each
        for i in range(len(seeds))
    ]
    takes = mi.generate(
        model, [item.text] * len(conditions), seeds, 3 * len(sentence.spoken.take.frames), edits=edits
    )
    return np.reshape(
        [min(mi.true_words(model, x).count(item.target), most) for x in takes], (-1, len(seeds))
    )


def on_held_out_sentences(run, layers):
    """No edit, the dial in each block, and each reading head knocked out."""
    model, predicted, got, slopes = run.model, [], [], []
    for sentence in searched_and_held_out(PairedTakes(mi.Workspace.on(run)))[1]:
        if not sentence.decision:
            say(f"  {sentence.item.id} has no exit decision")
            continue
        dials = [
            Dial(KEYS, each) for each in (layers, *([x] for x in range(len(model.blocks)) if [x] != layers))
        ]
        conditions = [[], *(dial.edits(sentence, asked) for dial in dials for asked in ASKS)]
        conditions += [
            [mi.knock_out(x, mi.ALL_FRAMES, head)] for x, head in run.summary["circuit"]["reading_heads"]
        ]
        counts = true_counts(sentence, conditions).mean(1)
        predicted.append(sentence.decision.under_each(conditions).cpu().numpy())
        got.append(counts)
        slopes.append((counts[1 : 1 + len(ASKS)] - counts[0]) @ ASKS / np.square(ASKS).sum())
    at_least("true copies got for each one asked", np.mean(slopes), 0.6, "")
    counts = np.array([predicted, got])  # [measure, sentence, condition]
    for name, x in {"counts": counts, "shifts from no edit": (counts - counts[..., :1])[..., 1:]}.items():
        at_least(f"r of {x[0].size} expected and real {name}", np.corrcoef(x.reshape(2, -1))[0, 1], 0.8, "")


def with_random_dials(run):
    """A null that has a count to move, as random weights do not: directions a tenth of the state's size."""
    model, rng, shown = run.model, np.random.default_rng(0), 0
    sentences = [x for x in searched_and_held_out(PairedTakes(mi.Workspace.on(run)))[1] if x.decision]
    for trial in range(TRIALS):
        name, rows = f"blocks.{(layer := trial % (len(model.blocks) - 1))}.hook_out", []
        states = mi.activations(model, sentences[0].spoken.take, [name])[name]
        vector = 0.1 * float(states.square().mean().sqrt()) * rng.standard_normal(states.shape[1])
        for sentence in sentences:
            dial = Dial(SAID, [layer], vector.tolist())
            plain, *moved = true_counts(sentence, [[], *(dial.edits(sentence, x) for x in ASKS)], SEEDS[:3])
            for asked, counts in zip(ASKS, moved, strict=True):
                rows += [(f"{sentence.item.id} {i}", asked, got) for i, got in enumerate(counts - plain)]
        shown += is_shown(pd.DataFrame(rows, columns=["batch", "asked", "got"]))
    at_most(f"random dials said to work, of {TRIALS}", 100 * shown / TRIALS, 5, "%")


def explained(model, folder):
    run = mi.run(out=folder) if model == "demo" else mi.run(model=model, out=folder, **SMALL)
    first = command("explain", folder)
    say(f"{model}: {first}, and again {command('explain', folder)}\n{first.result}")
    if model == "demo":
        at_most("seconds", first.seconds, 120, "")
        with_random_dials(run)
    if run.speaks and (clock := run.summary["circuit"].get("clock")):
        on_held_out_sentences(run, clock["layers"])


def main(models=("demo", "demo-twin", "demo-letters", f"text:{SMOLLM}")):
    with tempfile.TemporaryDirectory() as scratch:
        for number, model in enumerate(models):
            explained(model, Path(scratch, str(number)))
        verdicts = []
        for seed in range(TRIALS):
            model = f"text:{tiny.save_text_model('llama', Path(scratch, f'random {seed}'), seed)}"
            verdicts.append(
                mi.explain(mi.run(model=model, out=Path(scratch, f"run {seed}"), **SMALL)).summary["verdict"]
            )
        at_least(
            f'"not found" on {TRIALS} random models', 100 * verdicts.count("not found") / TRIALS, 95, "%"
        )
