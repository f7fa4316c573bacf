"""The states of a text's own tokens. A run does not store them, since reading a prompt is quick."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.reading import activations
from mechinterp.take import Take


def side_by_side(
    model: Backbone, take: Take, names: Sequence[str], prompt: bool = False
) -> Float[np.ndarray, "layer position width"]:
    """`activations` as one array, with any heads side by side."""
    found = activations(model, take, names, prompt=prompt)
    return np.stack([found[name].flatten(1).float().cpu().numpy() for name in names])


def text_states(
    model: Backbone, text: str, names: Sequence[str], spoken: Callable[[], Take]
) -> Float[np.ndarray, "layer text width"]:
    """At these hook points. Only a family that streams its text among the frames needs a take, `spoken`."""
    prompt = model.prompt_as_loaded(text)
    streamed = max(0, max(prompt.text_positions) + 1 - len(prompt))
    frames = np.zeros((streamed + 1, len(model.codebook_sizes)), int)  # the last is never read
    if streamed:
        own = spoken().frames[:streamed].reshape(-1, frames.shape[1])
        frames[: len(own)] = own
    return side_by_side(model, Take("text", text, frames), names, prompt=True)[:, list(prompt.text_positions)]
