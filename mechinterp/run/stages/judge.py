"""The judge stage: listen to the clips that each judge has not heard, and write takes.csv."""

from typing import Any

from mechinterp.errors import UserError
from mechinterp.judge.hearing import hear
from mechinterp.store.audio import read_clip
from mechinterp.store.run_folder import file_digest
from mechinterp.progress import progress
from mechinterp.run.run import Run, length_of, stage


def _hear_all(run: Run, name: str, frames: dict[str, int]) -> None:
    from mechinterp.judge.pool import clip_mapper  # with torch, which a finished stage does not need

    recogniser, wanted, made, method = run.judge(name), run.wanted, run.generated(), run.study.method

    def heard(take_id: str) -> tuple[str, dict[str, Any]]:
        if not (path := run.folder.clip(take_id)).exists():
            raise UserError(f"{path} is missing. Run: mechinterp synthesize {run.path}")
        hearing = hear(recogniser, *read_clip(path), wanted[take_id].item, method)
        advance(frames[take_id])
        return take_id, hearing | {"take": made[take_id].get("key"), "clip": file_digest(path)}

    # Longest first, so that the cores finish together. Counting frames makes the time left honest.
    order = sorted(frames, key=lambda take_id: -frames[take_id])
    with progress("Judging (frames)", sum(frames.values())) as advance, clip_mapper(recogniser) as each:
        run.folder.add_as_they_come(run.plan["judges"][name]["records"], each(heard, order))


def _unheard(run: Run, name: str) -> list[str]:
    """With any take whose clip has been replaced since it was heard."""
    made, heard = run.generated(), run.heard(name) if name in run.plan["judges"] else {}

    def replaced(take_id: str) -> bool:
        was, path = heard[take_id].get("clip"), run.folder.clip(take_id)
        return bool(was) and path.exists() and file_digest(path) != was

    return [t for t in run.wanted if t in made and (t not in heard or replaced(t))]


@stage
def judge(run: Run, also: str | None = None) -> None:
    """`also` adds a judge to compare with the main one."""
    if also:
        if not run.speaks:
            raise UserError(f"{run.study.name} writes text, so it needs no judge.")
        study = run.study.updated(other_judges=[*run.study.other_judges, also])
        for name in study.other_judges:  # one that does not load must not reach study.json
            run.judge(name)
        run.plan["settings"] = study.model_dump(mode="json")
        run.save_plan()
    made = run.generated()
    for name in run.judge_names:
        if name not in run.plan["judges"] or _unheard(run, name):
            run.judge(name)  # which may have a new revision, and so new records
            run.save_plan()
            if pending := _unheard(run, name):
                _hear_all(run, name, {take_id: length_of(made[take_id]) for take_id in pending})
    if not run.shard:
        run.folder.write_table("takes", run.takes)
        run.folder.write_table("copies", run.copies)
