"""From a take's frames to its audio or its text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.engine.batching import checked_text
from mechinterp.engine.hooks import Intervention
from mechinterp.engine.teacher import checked_frames, teacher_force
from mechinterp.take import Take

_FADE_S = 0.005  # at a join, where a step in the waveform would click


def render(
    model: Backbone, take: Take, edits: Sequence[Intervention] | None = None
) -> Float[np.ndarray, " sample"] | str:
    """The take's audio at `model.sample_rate`, or its text for a `text:` model.

    Where the vocoder reads hidden states, they come from a second pass, under the edits that the take was
    made with unless `edits` gives others. A take that was made in pieces is voiced in pieces.
    """
    checked_frames(autoregressive(model), take)
    outputs: list[Any] = [_rendered(model, x, take.edits if edits is None else edits) for x in take.apart()]
    if len(outputs) == 1:
        return outputs[0]
    if isinstance(outputs[0], str):
        pieces = zip(outputs, take.pieces, strict=False)
        return "".join(text.strip().removesuffix(x.closing) + x.gap for text, x in pieces).rstrip()
    return joined(outputs, model.sample_rate)


def joined(clips: Sequence[Float[np.ndarray, " sample"]], rate: int) -> Float[np.ndarray, " sample"]:
    audio, fade = np.concatenate(clips), round(_FADE_S * rate)
    for join in np.cumsum([len(clip) for clip in clips[:-1]], dtype=int):
        near = np.arange(max(join - fade, 0), min(join + fade, len(audio)))
        audio[near] *= abs(near - join + 0.5) / fade
    return audio


def _rendered(
    model: Backbone, take: Take, edits: Sequence[Intervention]
) -> Float[np.ndarray, " sample"] | str:
    frames, hidden = checked_frames(model, take), None
    prompt = model.prompt_as_loaded(checked_text(take.text))
    if model.vocodes_hidden:
        if model.vocodes_stop and not take.hit_cap:
            take = replace(take, frames=np.append(take.frames, int(model.stop_ids[0])))
        hidden = states_as_made(model, take, edits)
    with torch.no_grad():
        return model.decode(frames, prompt, hidden)


def states_as_made(
    model: Backbone, take: Take, edits: Sequence[Intervention] = ()
) -> Float[Tensor, "frame width"]:
    """The final state that predicted each frame of a single piece, given what the model remembered then."""
    new_frames, remembered, made = dict[Take, int](), take.frames[:0], 0
    forgettings = take.pieces[0].forgettings if take.pieces else ()
    for until, start, stop in (*forgettings, (len(take.frames), 0, 0)):
        remembered = np.concatenate([remembered, take.frames[made:until]])
        new_frames[replace(take, frames=remembered, pieces=())] = until - made
        remembered, made = np.delete(remembered, slice(start, stop), 0), until
    states = {
        x.take: cast(Tensor, x.final)[len(x.take.frames) - new_frames[x.take] :].clone()
        for x in teacher_force(model, list(new_frames), edits=edits, final=True)
    }
    return torch.cat([states[stretch] for stretch in new_frames])
