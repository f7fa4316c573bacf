"""The one way from a request to what was heard in it: generate, voice, hear. `Run.heard_take` then scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
from jaxtyping import Float

from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.engine import batching
from mechinterp.engine.hooks import for_take
from mechinterp.engine.render import render
from mechinterp.engine.rows import Job
from mechinterp.engine.teacher import checked_frames
from mechinterp.judge.hearing import hear
from mechinterp.judge.normalise import words_of
from mechinterp.judge.pool import clip_mapper
from mechinterp.judge.records import Hearing, Word
from mechinterp.repair.performing import repaired_batches
from mechinterp.runs.conditions import Condition, Request
from mechinterp.runs.planning import frame_budget
from mechinterp.runs.run import MadeTake
from mechinterp.runs.workspace import Workspace
from mechinterp.stimuli import Item
from mechinterp.store.audio import read_clip, write_clip
from mechinterp.store.run_folder import file_digest
from mechinterp.take import Take


class Clip(NamedTuple):
    item: Item
    path: Path
    take: str | None = None  # the key of the take that it voices


def sampling_of(work: Workspace, condition: Condition) -> Any:
    """The run's sampling with the condition's changes, of whatever kind the model takes."""
    return work.model.sampling.updated(**work.plan.sampling | dict(condition.sampling))


def job_of(work: Workspace, request: Request, condition: Condition) -> Job:
    model, (item, seed, _) = autoregressive(work.model), request
    with model.as_loaded.restored():
        budget = frame_budget(work.study, model, item, batching.checked_prompt(model, item.text))
    return Job(request.id, item.text, seed, budget, condition.controller_for(item, seed))


def generate(
    work: Workspace, orders: Sequence[tuple[Request, Condition]], **how: Any
) -> Iterator[dict[int, Take]]:
    """Groups of takes, by their place in `orders`, which share their sampling and any repair of the text.

    `how` is for the engine.
    """
    model = autoregressive(work.model)
    own = [condition.edits_for(request.item, request.seed) for request, condition in orders]
    shared = all(list(map(id, each)) == list(map(id, own[0])) for each in own)
    by_row: Iterable = [(None, own[0])] if shared else enumerate(own)
    edits = [for_take(x, row) for row, each in by_row for x in each]
    jobs = [job_of(work, *order) for order in orders]
    how.setdefault("batch_size", work.study.batch_size)
    first = orders[0][1]
    return repaired_batches(model, jobs, sampling_of(work, first), edits, first.text_repair, **how)


def timed_words(model: Backbone, take: Take, text: str) -> list[Word]:
    frames, prompt = checked_frames(model, take), model.prompt_as_loaded(take.text)
    ends = np.maximum.accumulate(
        [len(model.decode(frames[: i + 1], prompt)) for i in range(len(frames))] or [0]
    )
    return [
        Word(word, int(ends.searchsorted(match.start(), "right")), int(ends.searchsorted(match.end())) + 1)
        for match in regex.finditer(r"[\w'\u2019]+", text)
        for word in words_of(match[0])
    ]


def _words_of_pieces(model: Backbone, take: Take) -> Iterator[Word]:
    first_frame = 0
    for piece in take.apart():
        for word, start, end in timed_words(model, piece, str(render(model, piece))):
            yield Word(word, first_frame + start, first_frame + end)
        first_frame += len(piece.frames)


def made_take(take: Take) -> MadeTake:
    return MadeTake(
        take.frames.tolist(),
        take.hit_cap,
        take.redraws,
        take.not_finite,
        unreached=take.unreached,
        repair=take.repair,
        gave_up=take.gave_up,
        pieces=take.pieces,
    )


def voiced(
    work: Workspace, take: Take, output: Float[np.ndarray, " sample"] | str, path: Callable[[], Path]
) -> MadeTake:
    """Write a take's audio to `path()`, or keep its text in its record."""
    if isinstance(output, str):
        words = list(_words_of_pieces(autoregressive(work.model), take))
        return made_take(take)._replace(transcript=output.strip(), words=words)
    write_clip(path(), output, work.model.sample_rate)
    return made_take(take)


def hear_clips(
    work: Workspace,
    judge: str,
    clips: Mapping[str, Clip],
    records: str,
    on_finish: Callable[[str], None] = lambda name: None,
) -> dict[str, Hearing]:
    """What the judge hears in each clip, which is also kept in the folder `records` as it comes."""
    recogniser, method, heard = work.judge(judge), work.method, {}

    def listen(name: str) -> tuple[str, dict[str, Any]]:
        item, path, take = clips[name]
        heard[name] = hear(recogniser, *read_clip(path), item, method)._replace(
            take=take, clip=file_digest(path)
        )
        on_finish(name)
        return name, heard[name]._asdict()

    with clip_mapper(recogniser) as each:
        work.folder.add_as_they_come(records, each(listen, clips))
    return heard
