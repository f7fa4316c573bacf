"""Takes and clips under a repair: say each text's parts, join them, and fall back where one gives up."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from mechinterp.backbones.protocol import Backbone, Line, Model, Synthesiser
from mechinterp.engine.batching import checked_text
from mechinterp.engine.control import GiveUpError
from mechinterp.engine.hooks import Intervention
from mechinterp.engine.render import joined
from mechinterp.engine.rows import Job
from mechinterp.engine.scheduling import generate_batches
from mechinterp.errors import UserError
from mechinterp.repair import Part, Repair, repair_of
from mechinterp.sampling import Sampling, noise_key
from mechinterp.take import Piece, Take

Made = TypeVar("Made")


class Script(NamedTuple):
    """How one text will be said."""

    repair: Repair
    parts: Sequence[Part]  # none if it is said as it is
    gave_up: str  # why not by the repair that was asked for


class Spoken(NamedTuple):
    audio: Float[np.ndarray, " sample"]
    repair: str = ""
    gave_up: str = ""


def _fallback(repair: Repair, text: str, reason: str) -> Repair:
    if repair.fallback is None:
        raise UserError(f"The repair {repair.name} gave up on {text[:40]!r}, and has no fallback: {reason}.")
    return repair_of(repair.fallback)


def _script(model: Model, repair: Repair, text: str, gave_up: str = "") -> Script:
    repair.check(model)
    try:
        parts = repair.parts(model, checked_text(text))
    except GiveUpError as reason:
        return _script(model, _fallback(repair, text, str(reason)), text, gave_up or str(reason))
    if not isinstance(parts, Sequence) or not all(isinstance(part, Part) for part in parts):
        raise UserError(f"The repair {repair.name} must give a list of mi.Part, not {parts!r:.60}.")
    for part in parts:
        checked_text(part.text)
    if len(parts) > 1 and model.cloning == "optional" and not model.voice:
        warnings.warn(
            f"Without a reference clip, {model.name} may say each piece in another voice. Give it a voice.",
            stacklevel=1,
        )
    return Script(repair, parts, gave_up)


def _seeded(script: Script, text: str, seed: int) -> Iterator[tuple[Part, int]]:
    """Each part has noise of its own, or all that read alike would sound alike, and fail alike."""
    first = noise_key(text, seed)
    return ((part, first + number) for number, part in enumerate(script.parts))


def _whole(batches: Iterator[dict[int, Made]], groups: Sequence[Sequence]) -> Iterator[dict[int, list[Made]]]:
    """From batches of the members of `groups`, by their place among all, to batches of finished groups."""
    owners = [(owner, number) for owner, group in enumerate(groups) for number in range(len(group))]
    held: dict[int, dict[int, Made]] = {}
    for batch in batches:
        finished = {}
        for place, made in batch.items():
            owner, number = owners[place]
            held.setdefault(owner, {})[number] = made
            if len(held[owner]) == len(groups[owner]):
                finished[owner] = [x for _, x in sorted(held.pop(owner).items())]
        yield finished


def _jobs(job: Job, script: Script) -> list[Job]:
    seeded = _seeded(script, job.text, job.seed)
    return [
        replace(job, text=x.text + x.closing, seed=seed, controller=x.controller) for x, seed in seeded
    ] or [job]


def _joined(job: Job, script: Script, takes: list[Take]) -> Take:
    if not script.parts:
        return replace(takes[0], gave_up=script.gave_up)
    whole = Take(
        job.id, job.text, takes[0].frames[:0], job.seed, repair=script.repair.name, gave_up=script.gave_up
    )
    if any(take.not_finite for take in takes):
        return replace(whole, not_finite=True)
    # Nothing is said after a piece that did not finish, as in any take that is cut off.
    takes = takes[: next((i + 1 for i, take in enumerate(takes) if take.hit_cap), None)]
    frames = np.concatenate([take.frames for take in takes])
    pieces = [
        (take.pieces[0] if take.pieces else Piece(take.text, len(take.frames)))._replace(
            gap=part.gap, closing=part.closing
        )
        for take, part in zip(takes, script.parts, strict=False)
    ]
    hit_cap, redraws = takes[-1].hit_cap or len(frames) >= job.max_frames, sum(x.redraws for x in takes)
    return replace(whole, frames=frames[: job.max_frames], hit_cap=hit_cap, redraws=redraws, pieces=pieces)


def repaired_batches(
    model: Backbone,
    jobs: Sequence[Job],
    sampling: Sampling,
    edits: Sequence[Intervention] = (),
    repair: str | Repair | None = None,
    on_finish: Callable[[int], None] = lambda count: None,
    **how: Any,
) -> Iterator[dict[int, Take]]:
    """As `generate_batches`, which is given `how`. A job's budget is for all its parts together."""
    if repair is None:
        yield from generate_batches(model, jobs, sampling, edits, on_finish=on_finish, **how)
        return
    repair = repair_of(repair)
    if edits or any(job.controller for job in jobs):
        raise UserError("A repair changes the text and the frames, so it takes no edits and no controller.")
    by_text = {text: _script(model, repair, text) for text in dict.fromkeys(job.text for job in jobs)}
    waiting = {place: by_text[job.text] for place, job in enumerate(jobs)}
    while waiting:
        scripts, waiting = list(waiting.items()), {}
        groups = [_jobs(jobs[place], script) for place, script in scripts]
        batches = generate_batches(model, [job for group in groups for job in group], sampling, **how)
        for batch in _whole(batches, groups):
            finished = {}
            for number, takes in batch.items():
                place, script = scripts[number]
                if reason := next((take.gave_up for take in takes if take.gave_up), ""):
                    fallback = _fallback(script.repair, text := jobs[place].text, reason)
                    waiting[place] = _script(model, fallback, text, script.gave_up or reason)
                else:
                    finished[place] = _joined(jobs[place], script, takes)
            if finished:
                on_finish(len(finished))
                yield finished


def _lines(model: Synthesiser, line: Line, script: Script | None) -> list[Line]:
    if script and any(part.controller for part in script.parts):
        raise UserError(f"{model.name} makes a whole utterance at once, so it can take no controller.")
    lines = [Line(part.text, seed) for part, seed in _seeded(script, line.text, line.seed)] if script else []
    for text in (x.text for x in lines or [line]):
        if reason := model.too_long(text):
            raise UserError(f"The text starting {text[:40]!r} is too long for {model.name}: {reason}.")
    if lines and line.seconds:
        free = np.array([model.free_seconds(x.text) for x in lines])
        return [
            x._replace(seconds=s)
            for x, s in zip(lines, (line.seconds * free / free.sum()).tolist(), strict=True)
        ]
    return lines or [line]


def repaired_clips(
    model: Synthesiser,
    lines: Sequence[Line],
    sampling: Any,
    repair: str | Repair | None = None,
    batch_size: int | None = None,
) -> Iterator[dict[int, Spoken]]:
    """As the model's `speak`. A line's duration is shared among its parts as the model would share it."""
    scripts = [None if repair is None else _script(model, repair_of(repair), line.text) for line in lines]
    groups = [_lines(model, *each) for each in zip(lines, scripts, strict=True)]
    for batch in _whole(model.speak([x for group in groups for x in group], sampling, batch_size), groups):
        yield {
            place: Spoken(joined(clips, model.sample_rate), x.repair.name, x.gave_up)
            if (x := scripts[place]) and x.parts
            else Spoken(clips[0])
            for place, clips in batch.items()
        }
