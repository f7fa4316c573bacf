"""From settings to an open run. Every check comes before any writing."""

from contextlib import nullcontext
from pathlib import Path

from mechinterp.errors import UserError
from mechinterp.store.run_folder import RunFolder
from mechinterp.run import selection
from mechinterp.progress import note
from mechinterp.study.resuming import continued
from mechinterp.run.run import Run, load_model
from mechinterp.run.settings import Study
from mechinterp.run.shards import Shard


def _write(run: Run) -> None:
    run.plan = continued(run.folder, run.plan)
    run.save_plan()


def open_run(study: Study, path: str | Path, shard: Shard | None = None) -> Run:
    """Start a run, or reopen it with these settings."""
    folder = RunFolder(path)
    folder.require_ours_and_writable()
    items = selection.items(study.sets, study.stimuli, study.families, study.templates, study.counts)
    from mechinterp.tools.audit import words_missed

    deaf_to = sorted(words_missed(Path(study.audit))) if study.audit else []
    model = load_model(study)
    from mechinterp.tools.doctor import require_conformance
    from mechinterp.run.planning import make_plan

    if model.frame_rate is None and (study.judge or study.other_judges):
        raise UserError(f"{study.name} writes text, so it needs no judge. Remove that setting.")
    if model.frame_rate is not None:
        study = study.model_copy(update={"judge": study.judge or model.default_judge})
    run = Run(
        path, continued(folder, make_plan(study, model, items) | {"judges": {}, "deaf_to": deaf_to}), shard
    )
    run.model = model
    with run.fast_paths():
        require_conformance(model, [item.text for item in run.items.values()])
    for name in run.judge_names:
        run.judge(name)
    if "likelihood" in study.analyses:
        from mechinterp.study.likelihood import language_model

        language_model(study.likelihood_model, "cpu")
    with nullcontext() if shard else folder.locked(note):
        _write(run)
    if past_limit := run.plan["past_limit"]:
        first, reason = next(iter(past_limit.items()))
        note(f"Leaving out {len(past_limit)} items too long for the model, such as {first} ({reason}).")
    return run
