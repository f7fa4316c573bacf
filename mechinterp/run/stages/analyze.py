"""The analyze stage: stored takes and states in, results/ out."""

from collections.abc import Callable

import pandas as pd

from mechinterp.analysis.behavior import behavior
from mechinterp.experiments.rank import capacity
from mechinterp.experiments.jacobian.verdict import contraction
from mechinterp.experiments.probe import count_probes
from mechinterp.experiments.flatness.correlation import flatness_analysis
from mechinterp.experiments.likelihood import likelihood
from mechinterp.experiments.flatness.pointing import pointing
from mechinterp.analysis.result import Result
from mechinterp.analysis.scoring_rules import judge_gaps
from mechinterp.analysis.selection import flagged
from mechinterp.analysis.stored import Store
from mechinterp.errors import UserError
from mechinterp.store.states import States
from mechinterp.progress import note
from mechinterp.experiments.jacobian.measuring import measured_maps
from mechinterp.run.run import Run, stage
from mechinterp.run.settings import STATE_ANALYSES


def _behavior(run: Run, takes: pd.DataFrame) -> Result:
    result = behavior(takes, run.study.method)
    if len(run.judge_names) > 1:
        by_judge = {x: flagged(run.scored(name), run.plan["deaf_to"]) for name, x in run.judge_labels.items()}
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


def _inside(run: Run, takes: pd.DataFrame, states: Store) -> dict[str, Callable[[], dict[str, Result]]]:
    """Each analysis but behavior and patching, with the sections that it gives."""
    method = run.study.method
    return {
        "rank": lambda: {"rank": capacity(takes, states, method, _gpu(run))},
        "probe": lambda: {"probe": count_probes(takes, states, run.copies, method)},
        "flatness": lambda: {
            "flatness": flatness_analysis(takes, states, run.items, method),
            "pointing": pointing(takes, states, run.items, run.copies),
        },
        "jacobian": lambda: {"jacobian": contraction(measured_maps(run), method)},
        "likelihood": lambda: {"likelihood": _likelihood(run)},
    }


@stage
def analyze(run: Run) -> None:
    study, takes = run.study, flagged(run.takes, run.plan["deaf_to"])
    result, reads_states = Result(), set(study.analyses) & set(STATE_ANALYSES)
    with States(run.states_files() if reads_states else []) as states:
        if reads_states and (absent := run.to_capture.keys() - states.keys()):
            raise UserError(f"{len(absent)} takes have no states yet. Run: mechinterp capture {run.path}")
        not_finite = sorted(t for t in run.to_capture if t in states and not states[t].is_finite())
        inside = _inside(run, takes, {t: states[t] for t in states.keys() - set(not_finite)})
        for name in (name for name in study.analyses if name != "patching"):  # a stage of its own
            note(f"Analysing: {name}")
            if name == "behavior":
                counts = _behavior(run, takes)
                result = Result(result.tables | counts.tables, result.summary | counts.summary)
            else:
                for section, part in inside[name]().items():
                    result.add(section, part)
    broken = {t for t, record in run.generated().items() if record.get("not_finite")} & set(takes.take_id)
    about = {
        "method": study.method,
        "past_limit": sorted(run.plan["past_limit"]),
        "not_finite": sorted({*not_finite, *broken}),
    }
    run.folder.write_table("takes", run.takes)
    run.folder.write_table("copies", run.copies)
    run.write_results("analyses", Result(result.tables, about | result.summary))
