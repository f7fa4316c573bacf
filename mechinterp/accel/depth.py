"""The later codebooks of a frame, from a small transformer that runs across them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from mechinterp.accel.agreement import TOLERANCE, agrees, noise

States = Float[Tensor, "item width"]
Codes = Int[Tensor, " item"]
Logits = Float[Tensor, "item token"]
Pick = Callable[[Logits, int], Codes]  # given a codebook's logits, and its number


class _FrameCache:
    """All that a block asks of a cache. transformers' own is slow to set up for every frame."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if earlier := self._layers.get(layer):
            key, value = torch.cat([earlier[0], key], 2), torch.cat([earlier[1], value], 2)
        self._layers[layer] = key, value
        return key, value


@dataclass(frozen=True)
class DepthDecoder:
    """It reads the stack's state, then each code's `embed`; `head` gives the next code's logits.

    `upstream(state, codebook, the code before it, cache)` does the same by calling the whole decoder.
    """

    decoder: PreTrainedModel
    codebooks: int
    embed: Callable[[int, Codes], States]
    project: Callable[[Tensor], Tensor]
    head: Callable[[int, Float[Tensor, "item depth_width"]], Logits]
    upstream: Callable[
        [States, int, Int[Tensor, "item 1"], DynamicCache], Float[Tensor, "item position token"]
    ]

    def plain(self, pick: Pick, hidden: States, first: Codes) -> Int[Tensor, "item codebook"]:
        cache, codes = DynamicCache(), [first]
        for codebook in range(1, self.codebooks):
            codes.append(pick(self.upstream(hidden, codebook, codes[-1][:, None], cache)[:, -1], codebook))
        return torch.stack(codes, 1)

    def fast(self, pick: Pick, hidden: States, first: Codes) -> Int[Tensor, "item codebook"]:
        decoder, cache, codes = self.decoder, _FrameCache(), [first]
        cosines, sines = decoder.rotary_emb(hidden, torch.arange(self.codebooks, device=hidden.device)[None])
        for codebook in range(1, self.codebooks):
            x, span = self.embed(codebook - 1, codes[-1])[:, None], slice(codebook, codebook + 1)
            mask = None
            if codebook == 1:
                x, span = torch.cat([hidden[:, None], x], 1), slice(2)
                if decoder.config._attn_implementation == "eager":  # the others are causal without a mask
                    mask = x.new_full((1, 1, 2, 2), -torch.inf).triu(1)
            x, rotary = self.project(x), (cosines[:, span], sines[:, span])
            for block in decoder.layers:
                x = block(x, attention_mask=mask, position_embeddings=rotary, past_key_values=cache)
            codes.append(pick(self.head(codebook, decoder.norm(x[:, -1])), codebook))
        return torch.stack(codes, 1)

    def agrees(self, like: States) -> bool:
        def logits_by(way: Callable[[Pick, States, Codes], Tensor]) -> Tensor:
            seen, codes = [], torch.arange(2, device=like.device)

            def forced(logits: Logits, codebook: int) -> Codes:
                seen.append(logits.flatten())
                return codes + codebook % 2

            way(forced, noise(2, like.shape[1]).to(like), codes)
            return torch.cat(seen)

        ways = (lambda: logits_by(self.fast)), (lambda: logits_by(self.plain))
        return agrees(self.decoder, "the depth decoder's loop", *ways, TOLERANCE[like.dtype])
