"""The judge stage: listen to the clips that each judge has not heard, and write takes.csv."""

from mechinterp.errors import UserError
from mechinterp.progress import progress
from mechinterp.runs.workspace import Workspace, stage
from mechinterp.store.run_folder import file_digest


def _unheard(work: Workspace, name: str) -> list[str]:
    """With any take whose clip has been replaced since it was heard."""
    made, heard = work.made(), work.heard(name)

    def replaced(take_id: str) -> bool:
        was, path = heard[take_id].clip, work.folder.clip(take_id)
        return bool(was) and path.exists() and file_digest(path) != was

    return [t for t in work.requests if t in made and (t not in heard or replaced(t))]


def _hear(work: Workspace, name: str, take_ids: list[str]) -> None:
    from mechinterp.runs import making  # with torch, which a finished stage does not need

    made, clips = work.made(), {}
    # Longest first, so that the cores finish together. Counting frames makes the time left honest.
    for t in sorted(take_ids, key=lambda t: -made[t].frame_count):
        clips[t] = making.Clip(work.requests[t].item, work.folder.clip(t), made[t].key)
        if not clips[t].path.exists():
            raise UserError(f"{clips[t].path} is missing. Run: mechinterp synthesize {work.path}")
    with progress("Judging (frames)", sum(made[t].frame_count for t in clips)) as advance:
        making.hear_clips(
            work, name, clips, work.plan.judges[name].records, lambda t: advance(made[t].frame_count)
        )


def _plain_twin(work: Workspace, take_id: str) -> str | None:
    """The take without a condition, if it has the very same clip, as when a repair found nothing to do."""
    request = work.requests[take_id]
    plain = request.plain.id
    paths = [work.folder.clip(x) for x in (take_id, plain)]
    same = request.condition and all(x.exists() for x in paths) and len(set(map(file_digest, paths))) == 1
    return plain if same and plain in work.made() else None


def _hear_each_clip_once(work: Workspace, name: str) -> None:
    twins = {t: _plain_twin(work, t) for t in _unheard(work, name)}
    _hear(work, name, [t for t, twin in twins.items() if not twin])
    made, heard = work.made(), work.heard(name)
    copies = ((t, heard[twin]._replace(take=made[t].key)._asdict()) for t, twin in twins.items() if twin)
    work.folder.add_as_they_come(work.plan.judges[name].records, copies)


def write_takes(work: Workspace) -> None:
    work.folder.write_table("takes", work.takes)
    work.folder.write_table("copies", work.copies)


@stage
def judge(work: Workspace, also: str | None = None) -> None:
    """`also` adds a judge to compare with the main one."""
    if also:
        if not work.speaks:
            raise UserError(f"{work.study.name} writes text, so it needs no judge.")
        study = work.study.updated(other_judges=[*work.study.other_judges, also])
        work.judge(study.other_judges[-1])  # one that does not load must not reach the settings
        work.adopt(work.plan.but(settings=study))
    for name in work.judges:
        if _unheard(work, name):
            work.judge(name)  # which may have a new revision, and so new records
            _hear_each_clip_once(work, name)
    if not work.shard:
        write_takes(work)
