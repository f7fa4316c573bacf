"""The analyze stage: stored takes and states in, results/ out."""

import pandas as pd

from mechinterp.analysis.behavior import behavior
from mechinterp.analysis.capacity import capacity
from mechinterp.analysis.contraction import contraction
from mechinterp.analysis.count_probes import count_probes
from mechinterp.analysis.flatness import flatness_analysis
from mechinterp.analysis.likelihood import likelihood
from mechinterp.analysis.pointing import pointing
from mechinterp.analysis.result import Result
from mechinterp.analysis.scoring_rules import judge_gaps
from mechinterp.analysis.selection import flagged
from mechinterp.errors import UserError
from mechinterp.store.states import States
from mechinterp.study.progress import note
from mechinterp.study.repetition_maps import measured_maps
from mechinterp.study.run import Run, stage
from mechinterp.study.settings import STATE_ANALYSES


def _behavior(run: Run, takes: pd.DataFrame) -> Result:
    result = behavior(takes, run.study.method)
    if len(run.judge_names) > 1:
        by_judge = {name: flagged(run.scored(name), run.plan["deaf_to"]) for name in run.judge_names}
        result.tables["judges"] = judge_gaps(by_judge, run.study.method)
    return result


def _gpu(run: Run) -> str | None:
    """The run's GPU, if it had one and this machine has one too."""
    if run.plan["model"]["device"] != "cuda":
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else None


def _likelihood(run: Run) -> Result:
    from mechinterp.study.likelihood import cross_entropies, language_model

    model = language_model(run.study.likelihood_model, run.study.device)
    return likelihood(cross_entropies(model, run.items.values()), run.study.method)


@stage
def analyze(run: Run) -> None:
    study, method = run.study, run.study.method
    takes, copies = flagged(run.takes, run.plan["deaf_to"]), run.copies
    result, reads_states = Result(), set(study.analyses) & set(STATE_ANALYSES)
    with States(run.folder.states_files()) as states:
        if reads_states and (absent := run.to_capture.keys() - states.keys()):
            raise UserError(f"{len(absent)} takes have no states yet. Run: mechinterp capture {run.path}")
        not_finite = (
            sorted(t for t in run.to_capture if t in states and not states[t].is_finite())
            if reads_states
            else []
        )
        usable = {take_id: states[take_id] for take_id in states.keys() - set(not_finite)}
        for name in (name for name in study.analyses if name != "patching"):  # a stage of its own
            note(f"Analysing: {name}")
            if name == "behavior":
                counts = _behavior(run, takes)
                result = Result(result.tables | counts.tables, result.summary | counts.summary)
            elif name == "rank":
                result.add(name, capacity(takes, usable, method, _gpu(run)))
            elif name == "probe":
                result.add(name, count_probes(takes, usable, copies, method))
            elif name == "flatness":
                result.add(name, flatness_analysis(takes, usable, run.items, method))
                result.add("pointing", pointing(takes, usable, run.items, copies))
            elif name == "jacobian":
                result.add(name, contraction(measured_maps(run), method))
            else:
                result.add(name, _likelihood(run))
    broken = {t for t, record in run.generated().items() if record.get("not_finite")} & set(takes.take_id)
    about = {
        "model": study.name,
        "method": method,
        "covers": run.coverage,
        "past_limit": sorted(run.plan["past_limit"]),
    }
    run.folder.write_results(
        result.tables, about | {"not_finite": sorted({*not_finite, *broken})} | result.summary
    )
