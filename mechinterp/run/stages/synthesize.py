"""The synthesize stage: generate the takes that are missing, and voice them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import regex

from mechinterp.backbones.protocol import Backbone, Line
from mechinterp.engine.decode import Job, generate_batches
from mechinterp.engine.render import render
from mechinterp.engine.teacher import checked_frames
from mechinterp.judge.normalise import words_of
from mechinterp.store.audio import write_clip
from mechinterp.store.run_folder import Records, digest, file_digest
from mechinterp.run.stages.capture import set_aside_unusable_states
from mechinterp.run.conditions import ORACLE, condition_changes
from mechinterp.progress import progress
from mechinterp.study.resuming import FRAMES
from mechinterp.run.run import Run, Wanted, stage
from mechinterp.take import Take

_CLIPS_A_FILE = 16


def _written(model: Backbone, take: Take, text: str) -> dict[str, Any]:
    """A text model's transcript, with each word's frames standing in for its times."""
    frames, prompt = checked_frames(model, take), model.prompt(take.text)
    ends = np.maximum.accumulate(
        [len(model.decode(frames[: i + 1], prompt)) for i in range(len(frames))] or [0]
    )
    words = [
        (
            word,
            int(ends.searchsorted(match.start(), "right")),
            int(ends.searchsorted(match.end())) + 1,
        )
        for match in regex.finditer(r"[\w'\u2019]+", text)
        for word in words_of(match[0])
    ]
    return {"transcript": text.strip(), "words": words}


def _finish(run: Run, take: Take) -> dict[str, Any]:
    record = {"frames": take.frames.tolist(), "hit_cap": take.hit_cap, "redraws": take.redraws}
    record |= {"not_finite": True} if take.not_finite else {}
    output = render(run.model, take)
    if isinstance(output, str):
        return record | _written(run.model, take, output)
    write_clip(run.folder.clip(take.id), output, run.model.sample_rate)
    return record


def _generated(
    run: Run, wanted: dict[str, Wanted], sampling: Any, advance: Callable[[int], None]
) -> Iterator[Records]:
    items = run.plan["items"]
    requests = [
        Job(name, w.item.text, w.seed, items[w.item.id]["max_frames"]) for name, w in wanted.items()
    ]
    for batch in generate_batches(run.model, requests, sampling, (), run.study.batch_size, advance):
        run.require_unchanged()
        yield {take.id: _finish(run, take) for take in batch.values()}


def _spoken(
    run: Run, wanted: dict[str, Wanted], sampling: Any, advance: Callable[[int], None]
) -> Iterator[Records]:
    model, names = run.model, list(wanted)
    records: Records = {}
    lines = [
        Line(w.item.text, w.seed, run.plan["items"][w.item.id]["oracle_s"] if w.condition == ORACLE else None)
        for w in wanted.values()
    ]
    for clips in model.speak(lines, sampling, run.study.batch_size):
        if not records:
            run.require_unchanged()
        for place, audio in clips.items():
            write_clip(run.folder.clip(names[place]), audio, model.sample_rate)
            length = round(len(audio) / model.sample_rate * model.frame_rate)
            records[names[place]] = {"frames": [], "length": length, "hit_cap": False, "redraws": 0}
        advance(len(clips))
        if len(records) >= _CLIPS_A_FILE:
            yield records
            records = {}
    if records:
        yield records


def _key(run: Run, take_id: str, want: Wanted, record: dict[str, Any]) -> str:
    """What the take is and was made from. Whatever is worked out from it records this."""
    content = str(record["frames"]) if run.has_states else file_digest(run.folder.clip(take_id))
    about = run.plan["model"]["revision"], run.plan["model"]["dtype"], run.plan["settings"]["method"]
    return digest([*about, want.item.text, *want.item.counted_words, content])


@stage
def synthesize(run: Run) -> None:
    made, wanted = run.generated_takes(), run.wanted
    for take in list(made.values()) if run.speaks else ():
        if not run.folder.clip(take.id).exists():  # audio can always be remade, from the frames or the seed
            if run.has_states:
                _finish(run, take)
            else:
                del made[take.id]
    if not (missing := {take_id: want for take_id, want in wanted.items() if take_id not in made}):
        return
    shipped = run.model.sampling.updated(**run.plan["sampling"])
    with progress("Synthesising", len(missing)) as advance:
        for condition in dict.fromkeys(want.condition for want in missing.values()):
            chosen = {take_id: want for take_id, want in missing.items() if want.condition == condition}
            sampling = shipped.updated(**condition_changes(condition))
            # The record is written last: it is what marks the takes as finished.
            for records in (_generated if run.has_states else _spoken)(run, chosen, sampling, advance):
                keyed = {t: x | {"key": _key(run, t, chosen[t], x)} for t, x in records.items()}
                run.folder.add_records(FRAMES, keyed)
    set_aside_unusable_states(run)
