"""The synthesize stage: generate the takes that are missing, and voice them."""

from typing import Any

import numpy as np
import regex

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.decode import Request, generate_batches
from mechinterp.engine.render import render
from mechinterp.engine.teacher import checked_frames
from mechinterp.judge.normalise import words_of
from mechinterp.sampling import Sampling
from mechinterp.store.audio import write_clip
from mechinterp.study.progress import progress
from mechinterp.study.run import FRAMES, Run
from mechinterp.study.settings import condition_changes
from mechinterp.take import Take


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
    output = render(run.model, take)
    if isinstance(output, str):
        return record | _written(run.model, take, output)
    write_clip(run.folder.clip(take.id), output, run.model.sample_rate)
    return record


def synthesize(run: Run) -> None:
    made, wanted, study = run.generated_takes(), run.wanted, run.study
    for take in made.values() if run.speaks else ():
        if not run.folder.clip(take.id).exists():  # audio can always be remade from the frames
            _finish(run, take)
    if not (missing := {take_id: want for take_id, want in wanted.items() if take_id not in made}):
        return
    with progress("Synthesising", len(missing)) as advance:
        for condition in ("", *study.conditions):
            requests = [
                Request(
                    take_id,
                    want.item.text,
                    want.seed,
                    run.plan["items"][want.item.id]["max_frames"],
                )
                for take_id, want in missing.items()
                if want.condition == condition
            ]
            sampling = Sampling(**run.plan["sampling"]).updated(**condition_changes(condition))
            for batch in generate_batches(run.model, requests, sampling, (), study.batch_size, advance):
                # The record is written last: it is what marks the batch as finished.
                run.folder.add_records(FRAMES, {take.id: _finish(run, take) for take in batch.values()})
