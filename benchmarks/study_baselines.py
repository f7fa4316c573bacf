"""A whole study, against the paper's way and against the best that the peers can be put together into.

The baselines work on our takes, so that sampling luck does not change the work. They leave out
loading, files, statistics and the report, all of which our time includes.
"""

import copy
import tempfile
from collections import Counter

import numpy as np
import pandas as pd
import torch
from nnsight import NNsight
from transformers import pipeline

import mechinterp as mi
from benchmarks.analyses import refitted, svd_rank
from benchmarks.generate import upstream
from benchmarks.harness import SMOLLM, at_least, say, timed
from benchmarks.singular_values import whole_sequence_q
from mechinterp.compute.checkpoints import quiet
from mechinterp.engine.teacher import sequence_of
from mechinterp.judge.counts import count_units

WINDOW = ["take_id", "anchor", "lag_frames", "cut_block"]


def generated(model, takes, batched):
    sampling = model.sampling
    options = (
        {"do_sample": True, "temperature": sampling.temperature, "top_k": sampling.top_k}
        if sampling.temperature
        else {}
    )
    for group in [takes] if batched else [[take] for take in takes]:
        length = max(len(take.frames) for take in group)
        upstream(model, [take.text for take in group], length, min_new_tokens=length, **options)


def captured(model, take, wrapped):
    prompt, embeds = sequence_of(model, take)
    rows, columns, hidden, attention = slice(len(prompt) - 1, None), list(prompt.text_positions), [], []
    if wrapped is not None:
        with wrapped.trace(inputs_embeds=embeds[None], use_cache=False):
            for block in wrapped.layers:
                attention.append(block.self_attn.output[1][0, :, rows][..., columns])
                hidden.append(block.output[0, rows])
    else:
        output = model.lm(inputs_embeds=embeds[None], output_hidden_states=True, output_attentions=True)
        hidden = [layer[0, rows] for layer in output.hidden_states[1:]]
        attention = [layer[0, :, rows][..., columns] for layer in output.attentions]
    return torch.stack(hidden).numpy()


def ranks(run, states):
    rows, values = run.results["rank"], []
    for row in rows.itertuples():
        hidden, size = states[row.take_id][row.layer], row.window_frames
        values.append(
            np.mean([svd_rank(hidden[at : at + size]) for at in range(0, len(hidden) - size + 1, size)])
        )
        if row.rank_layer:
            svd_rank(hidden)
    inner = rows.layer < rows.layer.max()  # transformers' last state is already normalised
    return np.abs(np.array(values) / rows.windowed - 1)[inner].max()


def probes(run, states):
    for _, rows in run.takes[run.takes.take_id.isin(states)].groupby("family"):
        for window in range(4):
            parts = (
                [*np.array_split(states[take_id], 3, axis=1), states[take_id]] for take_id in rows.take_id
            )
            means = np.array([part[window].mean(1) for part in parts])
            for layer in range(means.shape[1]):
                refitted(means[:, layer], np.log2(rows.k.to_numpy()), rows.template.to_numpy(), 1.0)


def singular_values(run, model, takes, cut_after_window):
    ratios, windows = [1.0], run.results.get("jacobian_windows", pd.DataFrame(columns=[*WINDOW, "q"]))
    for row in windows[windows.q > 0].drop_duplicates(WINDOW).itertuples():
        prompt, embeds = sequence_of(model, takes[row.take_id])
        end = len(prompt) + row.anchor + 2 * row.lag_frames if cut_after_window else None
        q = whole_sequence_q(model, embeds[:end], len(prompt) - 1, row.anchor, row.lag_frames, row.cut_block)
        ratios.append(q / row.q)
    return np.abs(np.array(ratios) - 1).max()


def baseline(run, peers):
    model, takes, seconds, checks = (
        mi.load(run.study.model, "cpu").reader(),
        run.generated_takes(),
        Counter(),
        [],
    )
    seconds["generate"] = timed(lambda: generated(model, list(takes.values()), peers))[0]
    if run.speaks:
        listener, ours = pipeline("automatic-speech-recognition", run.study.judge, device="cpu"), run.takes
        seconds["voice and judge"], texts = timed(
            lambda: [listener(mi.render(model, takes[t]))["text"] for t in ours.take_id]
        )
        counts = [
            count_units(run.items[item], text).count_a for item, text in zip(ours.item_id, texts, strict=True)
        ]
        checks.append(f"same Count A on {(ours.count_a == counts).sum()} of {len(ours)}")
    model.lm.set_attn_implementation("eager")
    wrapped = NNsight(copy.deepcopy(model.stack)) if peers else None
    with torch.no_grad():
        seconds["capture"], states = timed(
            lambda: {t: captured(model, takes[t], wrapped) for t in run.to_capture}
        )
    seconds["rank"], rank_error = timed(lambda: ranks(run, states))
    seconds["probes"] = timed(lambda: probes(run, states))[0]
    seconds["q"], q_error = timed(lambda: singular_values(run, model, takes, peers))
    stages = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
    return seconds.total(), "; ".join(
        [stages, *checks, f"ranks within {rank_error:.0e}, q within {q_error:.0e}"]
    )


def compare(model, **settings):
    arms = {"families": ["word_rep", "control_word"], "q_cells": "headline", "seeds": [7], "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder, quiet():
        ours, run = timed(lambda: mi.run(out=folder, model=model, **arms | settings))
        say(f"{model}, {len(run.takes)} takes, {run.study.q_cells} q: ours {ours:.1f} s")
        for name, peers, target in ("the paper's way", False, 10), ("batched generate and nnsight", True, 3):
            theirs, detail = baseline(run, peers)
            at_least(f"against {name} ({theirs:.1f} s: {detail})", theirs / ours, target)


def main():
    for cells in "all", "headline":
        compare("demo-twin", templates=["t4", "t5", "t6"], counts=[3, 8, 16, 24], q_cells=cells)
    compare(f"text:{SMOLLM}", templates=["t4", "t5", "t6"], counts=[12, 24])
