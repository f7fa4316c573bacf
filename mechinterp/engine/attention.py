"""Attention to the text columns, without the frame-by-frame matrix.

A weight is exp(logit - log-sum-exp of its row). Fused attention computes the log-sum-exp anyway, so
only the text columns' logits are extra. This plugs into transformers' `AttentionInterface`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from mechinterp.accel.attention import implementation, scale_of, with_log_sum_exp
from mechinterp.accel.packing import Packing
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.hooks import SilentHookError
from mechinterp.engine.inside_attention import can_tap_attention
from mechinterp.errors import UserError


class Attended(NamedTuple):
    """What is needed to recover any of one block's attention weights."""

    query: Float[Tensor, "item head position width"]
    key: Float[Tensor, "item head position width"]
    scaling: float
    log_sum_exp: Float[Tensor, "item head position"]
    mask: Bool[Tensor, "item 1 position position"] | None  # beyond plain causality

    def weights(
        self, row: int, queries: slice, columns: Int[Tensor, " text"]
    ) -> Float[Tensor, "head frame text"]:
        positions = torch.arange(queries.start, queries.stop, device=columns.device)
        hidden = columns > positions[:, None]  # streamed text that has not arrived yet
        columns = columns.clamp(max=self.key.shape[2] - 1)
        if self.mask is not None:
            hidden = hidden | ~self.mask[row, 0, queries][:, columns]
        logits = self.query[row, :, queries].float() @ self.key[row][:, columns].float().mT
        logits.mul_(self.scaling).sub_(self.log_sum_exp[row, :, queries, None])
        return logits.exp_().masked_fill_(hidden, 0)


@contextmanager
def attention_taps(
    model: Backbone, taps: Mapping[int, Callable[[Attended], None]], packing: Packing | None = None
) -> Iterator[None]:
    """Call each layer's tap during one uncached pass. In a packed one, each sequence attends to itself."""
    if not (taps or packing):
        yield
        return
    if not can_tap_attention(model):
        raise UserError(
            f"{model.name} does not use transformers' shared SDPA attention, so its attention "
            "cannot be captured. Leave attention_layers empty; hidden states still work."
        )
    layer_of, silent = {part: layer for layer in taps for part in model.blocks[layer].modules()}, set(taps)

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
    ) -> tuple[Float[Tensor, "item position head width"], None]:
        if packing:
            query, key, value = map(packing.spread, (query, key, value))
        if (layer := layer_of.get(module)) is None:
            output = sdpa_attention_forward(module, query, key, value, attention_mask, **named)[0]
        else:
            scaling = scale_of(query, named)
            key, value = (repeat_kv(x, query.shape[1] // key.shape[1]) for x in (key, value))
            output, sums = with_log_sum_exp(model.stack, query, key, value, scaling, attention_mask)
            taps[layer](Attended(query, key, scaling, sums, attention_mask))
            silent.discard(layer)
            output = output.transpose(1, 2)
        if packing:
            output = packing.gathered(output.transpose(1, 2)).transpose(1, 2)
        return output.contiguous(), None

    with implementation(model.stack, attend, masked=not packing):  # a packed row, once spread, needs none
        yield
    if silent:
        raise SilentHookError(f"{model.name} ran no attention in blocks {sorted(silent)}.")
