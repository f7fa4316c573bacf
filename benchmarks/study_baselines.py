"""A study the paper's way, and as the best that batched `generate` and nnsight can be put together into.

Both work on our takes, so that sampling luck does not change the work. They load the models and save the
clips and states, but leave out the checks, the statistics and the report, which our time includes.
"""

import copy

import h5py
import numpy as np
import pandas as pd
import soundfile
import torch
from nnsight import NNsight

import mechinterp as mi
from benchmarks.analyses import refitted, svd_rank
from benchmarks.generate import sampled_like, upstream
from benchmarks.harness import in_all, measured
from benchmarks.judge import same_count_a, transcribed
from benchmarks.singular_values import whole_sequence_q
from mechinterp.checkpoints.loading import quiet
from mechinterp.engine.teacher import sequence_of

BATCH = 32
WINDOW = ["take_id", "anchor", "lag_frames", "cut_block"]


def generated(model, takes, size):
    """Texts of like length share a batch."""
    takes = sorted(takes, key=lambda take: len(take.text))
    for group in (takes[at : at + size] for at in range(0, len(takes), size)):
        length = max(1, *(len(take.frames) for take in group))
        upstream(model, [take.text for take in group], length, min_new_tokens=length, **sampled_like(model))


def captured(model, take, wrapped, file):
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
    file[f"{take.id}/attention"] = torch.stack(attention).numpy()
    file[f"{take.id}/hidden"] = states = torch.stack(hidden).numpy()
    return states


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
    ratios, windows = [], run.results.get("jacobian_windows", pd.DataFrame(columns=[*WINDOW, "q"]))
    for row in windows[windows.q > 0].drop_duplicates(WINDOW).itertuples():
        prompt, embeds = sequence_of(model, takes[row.take_id])
        end = len(prompt) + row.anchor + 2 * row.lag_frames if cut_after_window else None
        q = whole_sequence_q(model, embeds[:end], len(prompt) - 1, row.anchor, row.lag_frames, row.cut_block)
        ratios.append(q / row.q)
    return np.median(np.abs(np.array(ratios) - 1)) if ratios else None


def _inside(run, model, takes, path, peers):
    """The capture and analyze stages, and how far their answers are from ours."""
    wrapped = NNsight(copy.deepcopy(model.stack)) if peers else None
    with torch.no_grad(), h5py.File(path, "w") as file:
        capture = measured(lambda: {t: captured(model, takes[t], wrapped, file) for t in run.to_capture})
    rank, probe = (measured(lambda work=work: work(run, capture.result)) for work in (ranks, probes))
    q = measured(lambda: singular_values(run, model, takes, peers))
    stages = {"capture": capture._replace(result=None), "analyze": in_all([rank, probe, q])}
    return stages, rank.result, q.result


def baselines(folder, out):
    """Each way's stages, the paper's first; and which answers agree with ours."""
    run, checks, shared = mi.Run(folder), {}, {}
    takes, table = run.generated_takes(), run.takes
    with quiet():
        model = (loading := measured(lambda: mi.load(run.study.model, "cpu").reader())).result
        ways = [
            {
                "load": loading._replace(result=None),
                "generate": measured(lambda size=size: generated(model, takes.values(), size)),
            }
            for size in (1, BATCH)
        ]
    if run.speaks:  # the same code in both ways, so it is timed once
        paths = {take_id: out / f"{take_id}.flac" for take_id in table.take_id}
        shared["voice"] = measured(
            lambda: [
                soundfile.write(path, mi.render(model, takes[t]).clip(-1, 1), model.sample_rate)
                for t, path in paths.items()
            ]
        )
        shared["judge"] = measured(lambda: transcribed(paths.values(), run.study.judge))
        checks = dict(
            [same_count_a([run.items[x] for x in table.item_id], shared["judge"].result, table.count_a)]
        )
    model.lm.set_attn_implementation("eager")
    for peers, way in enumerate(ways):
        stages, rank_error, q_error = _inside(run, model, takes, out / "states.h5", peers)
        way |= shared | stages
        checks[f"ranks, within {rank_error:.0e}"] = rank_error < 1e-4
        if q_error is not None:  # power iteration stops early, and so reads low
            checks[f"q, within {q_error:.1%} at the median"] = q_error < 0.02
    return ways, checks
