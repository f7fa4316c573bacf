"""The later codebooks of a frame, from a small transformer that runs across them."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from mechinterp.backbones.protocol import Draw
from mechinterp.sampling import Sampling


def whole_frame(
    decoder: PreTrainedModel,
    hidden: Float[Tensor, "item width"],
    first: Int[Tensor, " item"],
    codebooks: int,
    embed: Callable[[int, Int[Tensor, " item"]], Float[Tensor, "item width"]],
    head: Callable[[int, Float[Tensor, "item depth_width"]], Float[Tensor, "item token"]],
    draw: Draw,
    sampling: Sampling,
    project: Callable[[Tensor], Tensor] = lambda x: x,
) -> Int[Tensor, "item codebook"]:
    """The decoder reads the stack's state, then each code's `embed`; `head` gives the next code's logits."""
    cache, codes = DynamicCache(config=decoder.config), [first]
    for codebook in range(1, codebooks):
        inputs = embed(codebook - 1, codes[-1])[:, None]
        if codebook == 1:
            inputs = torch.cat([hidden[:, None], inputs], 1)
        state = decoder(inputs_embeds=project(inputs), past_key_values=cache, use_cache=True)[0][:, -1]
        codes.append(draw.further(head(codebook, state), codebook, sampling))
    return torch.stack(codes, 1)
