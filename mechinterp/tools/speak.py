"""One text to one clip. Whatever can be refused without the model is refused before it loads."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mechinterp.backbones.registry import load
from mechinterp.errors import UserError
from mechinterp.progress import note
from mechinterp.repair import require_known
from mechinterp.repair.repeats import reading_of
from mechinterp.repair.words import require_text
from mechinterp.store.audio import MAX_CLIP_S, write_clip

if TYPE_CHECKING:
    from mechinterp.backbones.protocol import Model
    from mechinterp.repair.performing import Spoken

_FORMATS = {".wav": "WAV", ".flac": "FLAC"}


def _require_writable(out: Path, voice: str | None) -> None:
    if out.suffix.lower() not in _FORMATS or out.is_dir():
        raise UserError(f"--out must be a file that ends in {' or '.join(_FORMATS)}, not {out}.")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise UserError(f"Cannot write {out}: {out.parent} is not a folder that can be written to.")
    if voice and out.resolve() == Path(voice).expanduser().resolve():
        raise UserError(f"{out} is the reference clip. Choose another --out.")


def _spoken(model: "Model", text: str, repair: str | None, seed: int, max_seconds: float | None) -> "Spoken":
    from mechinterp.api import generate
    from mechinterp.backbones.protocol import Line, Synthesiser, autoregressive
    from mechinterp.engine.render import render
    from mechinterp.repair.performing import Spoken, repaired_clips
    from mechinterp.runs.planning import seconds_allowed

    if model.frame_rate is None:
        raise UserError(f"{model.name} writes text, so it has no clip to give. Use mi.speak in Python.")
    if isinstance(model, Synthesiser):
        if max_seconds:
            raise UserError(f"{model.name} makes a whole utterance at once, so it takes no --max-seconds.")
        batches = repaired_clips(model, [Line(text, seed)], model.sampling, repair)
        return next(batch[0] for batch in batches if batch)
    seconds = max_seconds or seconds_allowed(reading_of(text, aloud=True).text)
    budget = math.ceil(seconds * model.frame_rate)
    (take,) = generate(model, text, seed, budget, repair=repair)
    if take.hit_cap:
        advice = "Raise --max-seconds, or try" if len(take.frames) == budget else "That is its limit. Try"
        raise UserError(
            f"{model.name} had not finished after {len(take.frames) / model.frame_rate:.1f} s, so no clip "
            f"was written. {advice} another --seed{' or a shorter text' if repair else ' or --repair'}."
        )
    return Spoken(np.asarray(render(autoregressive(model), take)), take.repair, take.gave_up)


def speak_to_file(
    name: str, text: str, out: Path, repair: str | None, seed: int, max_seconds: float | None, **loading: Any
) -> None:
    """`out` is replaced only by a finished clip. `loading` is for `mi.load`."""
    require_text(text)
    if max_seconds is not None and not 0 < max_seconds <= MAX_CLIP_S:
        raise UserError(f"--max-seconds must be above 0 and at most {MAX_CLIP_S}, not {max_seconds:g}.")
    if repair is not None:
        require_known(repair)
    _require_writable(out, loading.get("voice"))
    spoken = _spoken(model := load(name, **loading), text, repair, seed, max_seconds)
    if not len(spoken.audio) or not np.isfinite(spoken.audio).all():
        raise UserError(f"{model.name} made no sound, so no clip was written. Try another --seed.")
    write_clip(out.resolve(), spoken.audio, model.sample_rate, _FORMATS[out.suffix.lower()])
    if spoken.gave_up:
        note(f"The repair {repair} gave up, since {spoken.gave_up}. The clip was made by {spoken.repair}.")
    elif repair is None and reading_of(text, aloud=True).runs:
        note("This text repeats itself, so the model may have lost count. Try --repair split.")
