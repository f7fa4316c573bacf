"""Find the reading heads, search for the best clock and counter, and confirm both on other sentences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.inside_attention import can_tap_attention
from mechinterp.experiments.circuit import verdict
from mechinterp.experiments.circuit.dials import Dial, clock_dials, counter_dials
from mechinterp.experiments.circuit.reading_heads import reading_heads
from mechinterp.experiments.circuit.sentences import Sentence, searched_and_held_out
from mechinterp.progress import note, progress
from mechinterp.runs.conditions import Condition
from mechinterp.runs.paired import PairedTakes
from mechinterp.runs.workspace import Workspace
from mechinterp.store.run_folder import as_json, digest

_RECORDS, _VERSION = "circuit", 1  # which rises when a record would come out otherwise
_SEARCHED_ASK, _SEEDS = 2, (0, 1, 2)
_NEARLY_BEST = 0.9


class _Reading(NamedTuple):
    heads: Sequence[dict[str, Any]] = ()  # the rows of their table
    loss: float | None = None  # in the frames' mean probability, when the reading heads are cut off
    loss_of_all: float | None = None


class _Search(NamedTuple):
    tried: list[dict[str, Any]]
    best: list[Any]  # a clock's dial, and a counter's if one can be tested
    items: list[str]
    by: str


def _turned(
    paired: PairedTakes, sentence: Sentence, seed: int, turns: Sequence[tuple[Dial, int]]
) -> list[dict]:
    """In free generation: a row for each turn of a dial, beside the unedited take with the same noise."""
    conditions = [
        Condition(dial.mechanism, edits=dial.edits(sentence, asked), columns={"asked": asked})
        for dial, asked in turns
    ]
    rows = pd.DataFrame(paired.compare(sentence.item, seed, [Condition("baseline"), *conditions]))
    rows["broken"] = rows.degenerate | rows.hit_cap
    baselines, rows = rows[rows.kind == "baseline"].set_index("batch"), rows[rows.kind != "baseline"]
    rows = rows.assign(
        mechanism=rows.kind,
        baseline_count=rows.batch.map(baselines["count"]),
        baseline_broken=rows.batch.map(baselines.broken),
        batch=f"{sentence.item.id} {seed}",
    )
    columns = (
        "batch item_id seed mechanism asked baseline_count count baseline_broken broken transcript output"
    )
    return rows[columns.split()].to_dict("records")


def _searched_shares(paired: PairedTakes, sentences: Sequence[Sentence], dials: Sequence[Dial]) -> np.ndarray:
    """Copies got for each one asked, in the direction that is followed less."""
    turns, got = [(dial, asked) for dial in dials for asked in (-_SEARCHED_ASK, _SEARCHED_ASK)], []
    for sentence in sentences:
        if sentence.decision:
            counts = sentence.decision.under_each(
                [[], *(dial.edits(sentence, asked) for dial, asked in turns)]
            )
            got.append((counts[1:] - counts[0]).nan_to_num(0).cpu().numpy())
        else:
            got.append(
                verdict.copies_got(pd.DataFrame(_turned(paired, sentence, _SEEDS[0], turns))).to_numpy()
            )
    shares = np.reshape(got, (len(sentences), len(dials), 2)) / [-_SEARCHED_ASK, _SEARCHED_ASK]
    return shares.clip(-1, 1).mean(0).min(1)


def _reading(model: Backbone, sentences: Sequence[Sentence]) -> _Reading:
    if not (controls := [x.control for x in sentences if x.control]) or not can_tap_attention(model):
        return _Reading()
    note("Finding the heads that read the text")
    found, table = reading_heads(model, controls)
    return _Reading(table.to_dict("records"), found.effect, found.effect_of_all)


def _search(paired: PairedTakes, sentences: Sequence[Sentence], reading: Sequence[int]) -> _Search:
    note("Testing a clock against a counter")
    timed, tried = [x for x in sentences if x.decision], list[dict[str, Any]]()

    def best_of(dials: Sequence[Dial]) -> tuple[Dial, float]:
        """With as few blocks as will do, and the best share."""
        shares = dict(enumerate(_searched_shares(paired, timed or sentences, dials).tolist()))
        tried.extend(_described(dials[i]) | {"share": share} for i, share in shares.items())
        top = max(shares.values())
        good = [i for i, share in shares.items() if share >= min(top, _NEARLY_BEST * top)]
        return dials[min(good, key=lambda i: (len(dials[i].layers), -shares[i]))], top

    clock, share = best_of(clock_dials(paired.model, reading))
    counters = counter_dials(timed or sentences, clock, share >= verdict.MIN_SHARE)
    best, items = (
        [clock, *([best_of(counters)[0]] if counters else [])],
        [x.item.id for x in timed or sentences],
    )
    return _Search(tried, best, items, "the exit decision" if timed else "free generation")


def _described(dial: Dial) -> dict[str, Any]:
    return {"mechanism": dial.mechanism, "moves": dial.moves, "layers": dial.layers}


def _not_found(reason: str, heads: Sequence[list[int]] = ()) -> Result:
    return Result(
        summary={"verdict": verdict.NOT_FOUND, "reason": reason, "reading_heads": list(heads), "site": None}
    )


def find_mechanism(work: Workspace) -> Result:
    paired = PairedTakes(work)
    searched, held_out = ([x for x in side if x.is_said] for side in searched_and_held_out(paired))
    if not (searched and held_out):
        return _not_found(
            "the model was not heard to say the repeated word twice, so there is no count to move"
        )
    about = _VERSION, work.maker, work.study.method, work.study.budget_s, work.study.seeds[0], paired.records
    key, done = digest([as_json(about), *(x.item.text for x in searched)]), work.folder.records(_RECORDS)

    def kept(name: str, compute: Callable[[], Any]) -> Any:
        """Each step is one record, so a kill costs one at most."""
        if (label := f"{key} {name}") not in done:
            done[label] = {"value": compute()}
            work.folder.add_records(_RECORDS, {label: done[label]})
        return done[label]["value"]

    reading = _Reading(*kept("reading", partial(_reading, paired.model, searched)))
    heads = sorted([x["layer"], x["head"]] for x in reading.heads if x["reads"])
    search = _Search(*kept("search", partial(_search, paired, searched, [layer for layer, _ in heads])))
    dials, rows = [Dial(*dial) for dial in search.best], []
    # A greedy model's seeds are one take, and would narrow the interval falsely.
    baselines = [(x, seed) for x in held_out for seed in (_SEEDS if x.temperature else _SEEDS[:1])]
    with progress("Confirming in free generation", len(baselines)) as advance:
        for sentence, seed in baselines:
            asks = -sentence.most_asked, -1, 1, sentence.most_asked
            turns = [(dial, asked) for dial in dials for asked in asks]
            rows += kept(f"{sentence.item.text} {seed}", partial(_turned, paired, sentence, seed, turns))
            advance(1)
    takes = pd.DataFrame(rows).query("not baseline_broken").drop(columns="baseline_broken")
    if takes.batch.nunique() < 2:
        return _not_found(
            "unedited takes of the held-out sentences loop or break, so no count can be moved", heads
        )
    takes = takes.assign(got=verdict.copies_got(takes))
    shares = {dial.mechanism: verdict.share_of(takes[takes.mechanism == dial.mechanism]) for dial in dials}
    shown = [x for x in dials if verdict.is_shown(takes[takes.mechanism == x.mechanism])]
    summary = {
        "verdict": verdict.verdict_of(takes),
        "reason": ""
        if len(dials) > 1
        else "a counter beside this clock could not be tested, for lack of word times",
        "reading_heads": heads,
        "reading_loss": reading.loss,
        "reading_loss_of_all": reading.loss_of_all,
        verdict.COUNTER: None,
        **{x.mechanism: _described(x) | shares[x.mechanism].named("share") for x in dials},
        "site": max(shown, key=lambda x: shares[x.mechanism].value).site if shown else None,
        "searched": search.items,
        "searched_by": search.by,
        "confirmed_on": takes.item_id.unique().tolist(),
        "frames_a_copy": {x.item.id: x.period for x in held_out},
        "broken": int(takes.broken.sum()),
        "broken_baselines": len(baselines) - takes.batch.nunique(),
    }
    tried = pd.DataFrame(search.tried).assign(layers=lambda x: x.layers.map(verdict.blocks_named))
    tables = {"circuit": verdict.asked_and_got(takes), "circuit_heads": pd.DataFrame(list(reading.heads))}
    return Result(tables | {"circuit_search": tried, "circuit_takes": takes}, summary)
