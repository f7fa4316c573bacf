"""The analyze stage: stored takes and states in, results/ out."""

from mechinterp.errors import UserError, unknown
from mechinterp.progress import note
from mechinterp.runs.experiment import experiments
from mechinterp.runs.stages.judge import write_takes
from mechinterp.runs.workspace import Workspace, stage
from mechinterp.store.states import States


@stage
def analyze(work: Workspace) -> None:
    chosen, stored = experiments(work.study.analyses), work.stored_results()
    for name in (name for name in work.study.analyses if name not in chosen):
        raise UserError(f"{unknown('experiment', name, experiments())} Install the package that adds it.")
    write_takes(work)
    with work.open_states() if work.needs_states else States([]) as states:
        if work.needs_states and (absent := work.to_capture.keys() - states.keys()):
            raise UserError(f"{len(absent)} takes have no states yet. Run: mechinterp capture {work.path}")
        not_finite = {t for t in work.to_capture if t in states and not states[t].is_finite()}
        work.states = {t: states[t] for t in states.keys() - not_finite}
        not_finite |= {t for t, take in work.made().items() if take.not_finite and t in work.requests}
        about = {
            "model": work.study.name,
            "method": work.study.method,
            "past_limit": sorted(work.plan.past_limit),
        }
        outdated = stored.outdated()
        kept = [
            name for name, x in stored.entries.items() if x.apart or (name in chosen and name not in outdated)
        ]
        stored.keep_only(kept, about | {"not_finite": sorted(not_finite)})
        for name in (name for name, experiment in chosen.items() if not experiment.apart):
            note(f"Analysing: {name}")
            work.perform(name)
