"""From a take's frames to its audio or its text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float

from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.engine.batching import checked_text
from mechinterp.engine.hooks import Intervention
from mechinterp.engine.teacher import checked_frames, teacher_force
from mechinterp.take import Take


def render(
    model: Backbone, take: Take, edits: Sequence[Intervention] | None = None
) -> Float[np.ndarray, " sample"] | str:
    """The take's audio at `model.sample_rate`, or its text for a `text:` model.

    Where the vocoder reads hidden states, they come from a second pass, under the edits that the take was
    made with unless `edits` gives others.
    """
    frames, hidden = checked_frames(autoregressive(model), take), None
    prompt = model.prompt_as_loaded(checked_text(take.text))
    if model.vocodes_hidden:
        read = take
        if model.vocodes_stop and not take.hit_cap:
            read = replace(take, frames=np.append(take.frames, int(model.stop_ids[0])))
        (capture,) = teacher_force(model, [read], edits=take.edits if edits is None else edits, final=True)
        hidden = capture.final
    with torch.no_grad():
        return model.decode(frames, prompt, hidden)
