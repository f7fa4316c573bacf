"""The commands that take tables or check a model, each beside its Python call. Most have no peer."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

import mechinterp as mi
from benchmarks.harness import agree, at_most, command, measured, say
from mechinterp.judge import SMALL_JUDGE

ITEMS = mi.items()


def both(label, call, *line, limit=None, statuses=(0,)):
    """The command's output and the call's result. The call is timed once its libraries have loaded."""
    typed, called = command(*line, statuses=statuses), measured(call, 2)
    say(f"{label}: Python {called}; command {typed}")
    if limit:
        at_most("the command", typed.seconds, limit, " s")
    return typed.result, called.result


def write_transcripts(path, count, models=1):
    """One in five loses a word."""
    rng, rows = np.random.default_rng(count + len(path.stem)), []
    for number in range(count):
        item, (seed, model) = ITEMS[number % len(ITEMS)], divmod(number // len(ITEMS), models)
        said = item.text.replace(f" {item.target}", "", int(rng.random() < 0.2))
        rows.append((f"m{model}", f"a{model % 3}", item.id, seed, said))
    pd.DataFrame(rows, columns=["model", "architecture", "item_id", "seed", "transcript"]).to_csv(
        path, index=False
    )
    return path


def own_script(path):
    """The least that a user might write: one count a row, with no checks, labels or number words."""
    table, targets = pd.read_csv(path), {item.id: item.target for item in ITEMS}
    words = table.transcript.str.lower().str.findall("[a-z']+")
    return pd.Series([said.count(targets[item]) for said, item in zip(words, table.item_id, strict=True)])


def tables(folder, count):
    old, new = (write_transcripts(folder / f"{name}.csv", count) for name in ("baseline", "new"))
    printed, takes = both(
        f"score, {count:,} transcripts", lambda: mi.score(old), "score", old, limit=count / 2000
    )
    say(f"  a script that only counts one word: {(script := measured(lambda: own_script(old)))}")
    repeated = takes.family == "word_rep"
    agree("its counts and ours", takes["count"][repeated].equals(script.result[repeated]))
    agree("both interfaces", pd.read_csv(io.StringIO(printed))["count"].equals(takes["count"]))
    printed, tests = both(
        f"gate, {count:,} a side", lambda: mi.gate(old, new), "gate", old, new, "--json", statuses=(0, 1)
    )
    agree("both interfaces", np.allclose(pd.DataFrame(json.loads(printed)["tests"]).p_value, tests.p_value))
    many = write_transcripts(folder / "many.csv", count, 6)
    line = "panel", many, "--no-bayes", "--json"
    printed, result = both(f"panel, {count:,} takes", lambda: mi.panel([many], bayes=False), *line)
    agree("both interfaces", json.loads(printed)["panel"]["verdict"] == result.summary["panel"]["verdict"])


def audit(folder, words):
    demo, clips = mi.load("demo"), folder / f"{words} words"
    clips.mkdir()
    for word in list(dict.fromkeys(word for item in ITEMS for word in item.counted_words))[:words]:
        take = mi.Take("t", word, demo.lexicon.renditions[word][0])
        soundfile.write(clips / f"{word}.wav", mi.render(demo, take), demo.sample_rate)
    line = "audit", "--judge", SMALL_JUDGE, "--clips", clips, "--count", 8, "--json"
    printed, result = both(
        f"audit, {words} words", lambda: mi.audit(SMALL_JUDGE, clips=clips, counts=[8]), *line
    )
    agree(
        "both interfaces", json.loads(printed)["counting"]["verdict"] == result.summary["counting"]["verdict"]
    )


def main():
    at_most("--help", command("--help").seconds, 1, " s")
    both("stimuli", mi.items, "stimuli", limit=1)
    both("models", mi.catalogue, "models", limit=1)
    both("flow layouts", mi.flow_layouts, "flow", "layouts")
    both("doctor demo", lambda: mi.doctor("demo"), "doctor", "demo", limit=60)
    with tempfile.TemporaryDirectory() as name:
        for scale in (1, 10):
            tables(Path(name), 10_000 * scale)
            audit(Path(name), 2 * scale)
