"""The synthesize stage: make the takes that are missing, and voice them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from mechinterp.backbones.protocol import Line, Synthesiser, autoregressive
from mechinterp.engine.hooks import Detour
from mechinterp.engine.render import render
from mechinterp.errors import UserError
from mechinterp.progress import progress
from mechinterp.repair.performing import repaired_clips
from mechinterp.runs import making
from mechinterp.runs.conditions import Condition, Request, name_of
from mechinterp.runs.run import MadeTake
from mechinterp.runs.stages.capture import set_aside_unusable_states
from mechinterp.runs.workspace import Workspace, stage
from mechinterp.store.audio import write_clip
from mechinterp.store.run_folder import FRAMES, digest, file_digest
from mechinterp.take import Take

Made = Iterator[tuple[Request, MadeTake]]


def _voiced(work: Workspace, take: Take) -> MadeTake:
    return making.voiced(
        work, take, render(autoregressive(work.model), take), partial(work.folder.clip, take.id)
    )


def _generated(
    work: Workspace, requests: list[Request], condition: Condition, advance: Callable[[int], None]
) -> Iterator[Made]:
    orders = [(x, replace(condition, edits=condition.edits_for(x.item, x.seed))) for x in requests]
    traced = any(isinstance(edit, Detour) for x, own in orders for edit in own.edits_for(x.item, x.seed))
    # An nnsight edit acts on every row of its call, so one that is made for each item needs a call each.
    for call in [[order] for order in orders] if traced and callable(condition.edits) else [orders]:
        for batch in making.generate(work, call, on_finish=advance):
            work.require_unchanged()
            yield ((call[place][0], _voiced(work, take)) for place, take in batch.items())


def _spoken(
    work: Workspace, requests: list[Request], condition: Condition, advance: Callable[[int], None]
) -> Made:
    model, items = cast(Synthesiser, work.model), work.plan.items
    lines = [
        Line(x.item.text, x.seed, items[x.item.id].oracle_s if condition.oracle_duration else None)
        for x in requests
    ]
    sampling = making.sampling_of(work, condition)
    for clips in repaired_clips(model, lines, sampling, condition.text_repair, work.study.batch_size):
        work.require_unchanged()
        for place, (audio, repair, gave_up) in clips.items():
            write_clip(work.folder.clip(requests[place].id), audio, model.sample_rate)
            length = round(len(audio) / model.sample_rate * (model.frame_rate or 0))
            yield requests[place], MadeTake([], length=length, repair=repair, gave_up=gave_up)
        advance(len(clips))


def _keyed(work: Workspace, request: Request, take: MadeTake) -> MadeTake:
    model, item = work.plan.model, request.item
    # Edits can reach the sound without changing the frames.
    by_sound = work.speaks and (request.condition or not work.has_frames)
    content = str(take.frames), file_digest(work.folder.clip(request.id)) if by_sound else ""
    key = digest([model.revision, model.dtype, work.study.method, item.text, *item.counted_words, *content])
    return take._replace(key=key, condition=request.condition)


@stage
def synthesize(work: Workspace) -> None:
    made, missing = work.generated_takes(), dict[str, list[Request]]()
    for take_id, request in work.requests.items():
        silent = take_id in made and work.speaks and not work.folder.clip(take_id).exists()
        if (
            silent
            and work.has_frames
            and not (request.condition and autoregressive(work.model).vocodes_hidden)
        ):
            _voiced(work, made[take_id])
        elif silent or take_id not in made:
            missing.setdefault(request.condition, []).append(request)
    conditions = {written: work.study.condition(written) for written in missing}
    for written in (written for written, condition in conditions.items() if not condition):
        raise UserError(
            f"The condition {name_of(written)!r} was made in Python, and lacks {len(missing[written])} "
            "takes. Give it to mi.run again, or set conditions without it."
        )
    if not missing:
        return
    with progress("Synthesising", sum(map(len, missing.values()))) as advance:
        for written, requests in missing.items():
            order = work, requests, cast(Condition, conditions[written]), advance
            # The record is written last: it is what marks the takes as finished.
            for batch in _generated(*order) if work.has_frames else [_spoken(*order)]:
                work.folder.add_as_they_come(
                    FRAMES, ((x.id, _keyed(work, x, take)._asdict()) for x, take in batch)
                )
    set_aside_unusable_states(work)
