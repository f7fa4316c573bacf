"""The later codebooks of a frame, from a small transformer that runs across them."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from mechinterp.backbones.protocol import Draw
from mechinterp.sampling import Sampling


class _FrameCache:
    """All that a block asks of a cache. transformers' own is slow to set up for every frame."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if earlier := self._layers.get(layer):
            key, value = torch.cat([earlier[0], key], 2), torch.cat([earlier[1], value], 2)
        self._layers[layer] = key, value
        return key, value


def plain_frame(
    logits_of: Callable[[int, Int[Tensor, "item 1"], DynamicCache], Float[Tensor, "item position token"]],
    first: Int[Tensor, " item"],
    codebooks: int,
    draw: Draw,
    sampling: Sampling,
) -> Int[Tensor, "item codebook"]:
    """`logits_of(codebook, the code before it, cache)` calls the whole decoder, as upstream does."""
    cache, codes = DynamicCache(), [first]
    for codebook in range(1, codebooks):
        codes.append(draw.further(logits_of(codebook, codes[-1][:, None], cache)[:, -1], codebook, sampling))
    return torch.stack(codes, 1)


def whole_frame(
    decoder: PreTrainedModel,
    hidden: Float[Tensor, "item width"],
    first: Int[Tensor, " item"],
    codebooks: int,
    embed: Callable[[int, Int[Tensor, " item"]], Float[Tensor, "item width"]],
    head: Callable[[int, Float[Tensor, "item depth_width"]], Float[Tensor, "item token"]],
    draw: Draw,
    sampling: Sampling,
    project: Callable[[Tensor], Tensor],
) -> Int[Tensor, "item codebook"]:
    """The decoder reads the stack's state, then each code's `embed`; `head` gives the next code's logits."""

    def codes_after(draw: Draw, hidden: Tensor, first: Tensor) -> Tensor:
        cosines, sines = decoder.rotary_emb(hidden, torch.arange(codebooks, device=hidden.device)[None])
        cache, codes = _FrameCache(), [first]
        for codebook in range(1, codebooks):
            x, span = embed(codebook - 1, codes[-1])[:, None], slice(codebook, codebook + 1)
            mask = None
            if codebook == 1:
                x, span = torch.cat([hidden[:, None], x], 1), slice(2)
                if decoder.config._attn_implementation == "eager":  # the others are causal without a mask
                    mask = x.new_full((1, 1, 2, 2), -torch.inf).triu(1)
            x, rotary = project(x), (cosines[:, span], sines[:, span])
            for block in decoder.layers:
                x = block(x, attention_mask=mask, position_embeddings=rotary, past_key_values=cache)
            codes.append(draw.further(head(codebook, decoder.norm(x[:, -1])), codebook, sampling))
        return torch.stack(codes, 1)

    return draw.replayed(codes_after, hidden, first)
