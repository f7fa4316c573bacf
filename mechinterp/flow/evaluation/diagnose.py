"""`flow diagnose`: what each block call does, and what happens without it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.accel.linear import fast_linear
from mechinterp.analysis.result import Result
from mechinterp.device import dtype_name
from mechinterp.engine.hooks import SilentHookError
from mechinterp.engine.points import INPUT, OUTPUT, Point, attach
from mechinterp.flow.evaluation.block_calls import block_calls, call_measures
from mechinterp.flow.evaluation.evaluate import judge_for
from mechinterp.flow.evaluation.scores import removal_table
from mechinterp.flow.evaluation.scoring import Scorer
from mechinterp.flow.evaluation.trials import (
    Clip,
    Models,
    TrialFolder,
    Trials,
    cases_for,
    list_label,
    load_flow,
    model_names,
)
from mechinterp.flow.report import SECTIONS, published_flow
from mechinterp.flow.sampler import Utterance, flow_times, sample
from mechinterp.flow.synthesiser import FlowSynthesiser
from mechinterp.progress import note, progress
from mechinterp.report.folder import write_results
from mechinterp.sampling import Euler
from mechinterp.store import places
from mechinterp.store.run_folder import RunFolder, digest
from mechinterp.store.states import writing_states
from mechinterp.take import Take

EULER, BRANCHES = Euler(steps=16), ("conditional", "unconditional")
_TIMES = flow_times(EULER)[:-1]
# The steps that start nearest to 1/8, 2/8 ... 7/8.
STEPS = (_TIMES[:, None] - torch.arange(1, 8) / 8).abs().argmin(0).tolist()


def states_by_step(
    model: FlowSynthesiser, utterances: list[Utterance]
) -> dict[int, Float[Tensor, "boundary item frame width"]]:
    """At each of `STEPS` on the sampler's own path: the first call's input, then every call's output."""
    points = [Point(0, INPUT), *(Point(call, OUTPUT) for call in range(len(model.blocks)))]
    seen: dict[int, list[Tensor]] = {step: [] for step in STEPS}
    fired = 0

    def keep(states: Tensor) -> Tensor:
        nonlocal fired
        if (step := fired // len(points)) in seen:
            seen[step].append(states.float().cpu())
        fired += 1
        return states

    with ExitStack() as handles, torch.inference_mode(), fast_linear(model.flow.network):
        for point in points:
            handles.enter_context(attach(model, point, keep))
        sample(model.flow.network, utterances, EULER)
    if fired != EULER.steps * len(points):
        raise SilentHookError(f"{model.name} ran {fired} hooks, not {EULER.steps * len(points)}.")
    return {step: torch.stack(seen.pop(step)) for step in STEPS}


@contextmanager
def without_call(model: FlowSynthesiser, call: int) -> Iterator[None]:
    """Pass the input of one call, counted from 0, straight on."""
    held: list[Tensor] = []

    def hold(states: Tensor) -> Tensor:
        held.append(states)
        return states

    with attach(model, Point(call, INPUT), hold), attach(model, Point(call, OUTPUT), lambda _: held.pop()):
        yield


def _settings(trials: Trials) -> Iterator[tuple[int, float, str, Float[np.ndarray, "boundary frame width"]]]:
    """For each sentence, flow time and branch, the states over its own frames."""
    utterances = [trials.utterance(place, 0) for place in range(len(trials.cases))]
    with progress(f"{trials.label}: block calls", len(utterances)) as advance:
        for batch in trials.flow.batches(utterances, most=8):
            for step, states in states_by_step(trials.model, [utterances[place] for place in batch]).items():
                for row in range(states.shape[1]):
                    place, branch = batch[row % len(batch)], BRANCHES[row // len(batch)]
                    yield (
                        place,
                        round(float(_TIMES[step]), 3),
                        branch,
                        states[:, row, : utterances[place].frames].numpy(),
                    )
            advance(len(batch))


def _measured(
    trials: Trials, folder: RunFolder, keep: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    model, layout, updates, cosines = trials.model, trials.flow.network.architecture.layout, [], []
    about = {"model": trials.label, "revision": model.revision, "dtype": dtype_name(model.dtype)}
    path = folder.file("states", f"{digest([trials.label])}.h5")
    with writing_states(path, **about, layers=list(range(len(layout))), attention_layers=[]) as writer:
        for place, time, branch, states in _settings(trials):
            case, setting = trials.cases[place], {"model": trials.label, "time": time, "branch": branch}
            sizes, alike = call_measures(states, layout)
            updates += [
                setting | {"block": layout[i], "call": i + 1, "relative_update": size}
                for i, size in enumerate(sizes)
            ]
            cosines += [
                setting | {"block": layout[a], "first_call": a + 1, "second_call": b + 1, "cosine": cosine}
                for (a, b), cosine in alike.items()
            ]
            if place < keep:
                take = Take(
                    f"{trials.label} {case.id} t={time} {branch}", case.text, np.arange(states.shape[1])
                )
                writer.add(take, [], states[1:], np.zeros((0, 0, states.shape[1], 0), np.float32))
    return updates, cosines


def _removals(trials: Trials) -> Iterator[Clip]:
    yield from (clip._replace(columns=clip.columns | {"call": np.nan}) for clip in trials.spoken([0], EULER))
    for call in range(len(trials.model.blocks)):
        clips = trials.spoken(
            [0], EULER, f"without call {call + 1}", partial(without_call, trials.model, call)
        )
        yield from (clip._replace(columns=clip.columns | {"call": call + 1}) for clip in clips)


def diagnose_flow(
    models: Models,
    sentences: str | Path | None = None,
    out: str | Path = "artifacts/flow-diagnosis",
    limit: int | None = 128,
    removal: bool = True,
    keep: int = 1,
    audio_root: str | Path | None = None,
    true_duration: bool = False,
    judge: str | None = None,
    device: str | None = None,
    dtype: str = "float32",
) -> Result:
    """Relative updates, visit cosines and call removal, into `out`, with the states of `keep` sentences."""
    names, folder = model_names(models), TrialFolder(out)
    folder.require_ours_and_writable()
    cases = cases_for(names, sentences, audio_root, limit)
    scorer, result = Scorer(folder, device, judge if removal else None, None, None), Result()
    updates, cosines, provenance = [], [], {}
    layouts: list[str] = []
    clips: list[Clip] = []
    with folder.locked(note):
        folder.claim("diagnose", sentences)
        for label, name in names.items():
            trials = Trials(label, load_flow(name, device, dtype), cases, folder, true_duration)
            if removal and not layouts:
                scorer.default_judge(judge_for(trials.model))
            sizes, alike = _measured(trials, folder, keep)
            updates += sizes
            cosines += alike
            clips += _removals(trials) if scorer.judge else ()
            layouts.append(trials.layout)
            provenance[label] = f"{places.label(name)} ({trials.model.revision}), layout {trials.layout}"
        columns = ["model", "time", "branch", "block", "first_call", "second_call", "cosine"]
        result.add(
            "flow_updates",
            block_calls(
                pd.DataFrame(updates), pd.DataFrame(cosines, columns=columns).astype({"cosine": float})
            ),
        )
        if removal:
            result.add(
                "flow_removal",
                removal_table(scorer.table(clips))
                if clips
                else Result.missing(scorer.missing["wer"].rstrip(".")),
            )
        provenance["Sentences"] = f"{len(cases)} from {list_label(sentences)}, at {EULER.steps} steps"
        write_results(
            folder.path,
            "What does each block call do?",
            result,
            SECTIONS,
            provenance,
            published_flow(layouts),
        )
    return result
