"""`flow evaluate`: models side by side on one list, over seeds and numbers of steps."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.errors import UserError
from mechinterp.flow.evaluation.resources import resources
from mechinterp.flow.evaluation.scores import TRUE_FEATURES, flow_scores
from mechinterp.flow.evaluation.scoring import PAPER_JUDGE, Scorer
from mechinterp.flow.evaluation.trials import (
    Models,
    TrialFolder,
    Trials,
    cases_for,
    list_label,
    load_flow,
    model_names,
)
from mechinterp.flow.features import Mel
from mechinterp.flow.report import SECTIONS, published_flow
from mechinterp.flow.synthesiser import FlowSynthesiser
from mechinterp.progress import note
from mechinterp.report.folder import write_results
from mechinterp.sampling import Euler
from mechinterp.store import places


def judge_for(model: FlowSynthesiser) -> str:
    return PAPER_JUDGE if isinstance(model.flow.features, Mel) else model.default_judge


def _distinct(name: str, values: int | Iterable[int]) -> list[int]:
    if not (listed := list(dict.fromkeys(values if isinstance(values, Iterable) else [values]))):
        raise UserError(f"{name} is empty.")
    return listed


def evaluate_flow(
    models: Models,
    sentences: str | Path | None = None,
    out: str | Path = "artifacts/flow-evaluation",
    steps: int | Iterable[int] = (4, 32),
    seeds: int | Iterable[int] = (0, 1, 2),
    limit: int | None = None,
    audio_root: str | Path | None = None,
    true_duration: bool = False,
    judge: str | None = None,
    speaker_model: str | None = None,
    utmos: str | Path | None = None,
    device: str | None = None,
    dtype: str = "float32",
    **sampling: float,
) -> Result:
    """Score flow models on a list of sentences, into the folder `out`. Keywords set `guidance` and `sway`."""
    names, folder, chosen_seeds = model_names(models), TrialFolder(out), _distinct("seeds", seeds)
    eulers = [Euler().updated(**sampling, steps=count) for count in _distinct("steps", steps)]
    folder.require_ours_and_writable()
    cases = cases_for(names, sentences, audio_root, limit)
    scorer, clips, measured = Scorer(folder, device, judge, speaker_model, utmos), [], []
    provenance: dict[str, str] = {}
    with folder.locked(note):
        folder.claim("evaluate", sentences)
        for label, name in names.items():
            trials = Trials(label, load_flow(name, device, dtype), cases, folder, true_duration)
            measured += resources(trials, eulers, chosen_seeds[0])
            if not provenance:
                scorer.default_judge(judge_for(trials.model))
                clips += trials.resynthesised(TRUE_FEATURES)
            clips += [clip for euler in eulers for clip in trials.spoken(chosen_seeds, euler)]
            provenance[label] = (
                f"{places.label(name)} ({trials.model.revision}), layout {trials.layout}, "
                f"on {trials.model.device.type} in {dtype}"
            )
        result = Result()
        result.add("flow_scores", flow_scores(scorer.table(clips), scorer.missing))
        result.tables["flow_resources"] = pd.DataFrame(measured)
        provenance |= {
            "Sentences": f"{len(cases)} from {list_label(sentences)}",
            "Seeds": ", ".join(map(str, chosen_seeds)),
            "Sampling": f"guidance {eulers[0].guidance}, sway {eulers[0].sway}",
            "Judge": f"{places.label(scorer.judge.name)} ({scorer.judge.revision})"
            if scorer.judge
            else "none",
            "Speaker model": places.label(speaker_model or "none"),
        }
        write_results(
            folder.path,
            "How well do these flow models speak?",
            result,
            SECTIONS,
            provenance,
            published_flow(result.tables["flow_resources"].layout),
        )
    return result
