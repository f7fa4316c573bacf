"""Attention to the text columns, without the frame-by-frame matrix.

A weight is exp(logit - log-sum-exp of its row). Fused attention computes the log-sum-exp anyway, so
only the text columns' logits are extra. This plugs into transformers' `AttentionInterface`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.hooks import SilentHookError
from mechinterp.engine.packing import Packing
from mechinterp.errors import UserError
from mechinterp.switch import fast_paths_are_on

_NAME, _REPLACED_NAME = "mechinterp_text_taps", "mechinterp_replaced"
_QUERY_CHUNK = 256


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


AttentionTap = Callable[[Attended], None]
_taps: ContextVar[dict[nn.Module, AttentionTap]] = ContextVar("attention_taps")
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float], Float[Tensor, "item head position width"]]
_attend: ContextVar[Attend] = ContextVar("attend")


def _fused(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
    if query.device.type == "cuda":
        output, log_sum_exp, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, None, True, is_causal=True, scale=scaling
        )
        return output, log_sum_exp[:, :, : query.shape[2]]  # padded to a multiple of 32
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, is_causal=True, scale=scaling
    )


def _chunked(
    query: Tensor, key: Tensor, value: Tensor, scaling: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For what the fused kernels lack: sliding windows, padding, and values of another width."""
    positions = torch.arange(query.shape[2], device=query.device)
    outputs, sums = [], []
    for rows in positions.split(_QUERY_CHUNK):
        seen = positions <= rows[:, None] if mask is None else mask[:, :, rows]
        logits = (query[:, :, rows].float() @ key.float().mT * scaling).where(seen, -torch.inf)
        sums.append(logits.logsumexp(-1))
        weights = logits.softmax(-1).where(seen.any(-1, keepdim=True), 0)  # padding sees nothing
        outputs.append(weights.to(value.dtype) @ value)
    return torch.cat(outputs, 2), torch.cat(sums, 2)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    tap = _taps.get({}).get(module)
    if tap is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
    key, value = (repeat_kv(x, query.shape[1] // key.shape[1]) for x in (key, value))
    if attention_mask is None and value.shape[-1] == key.shape[-1] and fast_paths_are_on():
        output, log_sum_exp = _fused(query, key, value, scaling)
    else:
        output, log_sum_exp = _chunked(query, key, value, scaling, attention_mask)
    tap(Attended(query, key, scaling, log_sum_exp, attention_mask))
    return output.transpose(1, 2).contiguous(), None


def can_tap_attention(model: Backbone) -> bool:
    """False for models with attention code of their own: ALiBi, logit caps, sinks."""
    stack = model.stack
    return stack.config._attn_implementation == "sdpa" and stack._can_set_attn_implementation()


def _replaced(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return _attend.get()(module, query, key, value, scale).transpose(1, 2).contiguous(), None


@contextmanager
def _implementation(
    model: Backbone, name: str, function: Callable, variable: ContextVar, value: Any
) -> Iterator[None]:
    AttentionInterface.register(name, function)
    token = variable.set(value)
    model.stack.config._attn_implementation = name
    try:
        yield
    finally:
        model.stack.config._attn_implementation = "sdpa"
        variable.reset(token)


def attending_with(model: Backbone, attend: Attend) -> AbstractContextManager[None]:
    """Have `attend(module, query, key, value, scale)` do the stack's attention, masks included."""
    return _implementation(model, _REPLACED_NAME, _replaced, _attend, attend)


def attending_apart(model: Backbone, packing: Packing) -> AbstractContextManager[None]:
    """For a packed pass: each sequence attends to itself alone. Enter it inside `attention_taps`."""

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        query, key, value = map(packing.spread, (query, key, value))
        return packing.gathered(
            _attention(module, query, key, value, None, scaling=scaling)[0].transpose(1, 2)
        )

    return attending_with(model, attend)


@contextmanager
def attention_taps(model: Backbone, taps: dict[int, AttentionTap]) -> Iterator[None]:
    """Call each layer's tap during one uncached forward pass."""
    if not taps:
        yield
        return
    if not can_tap_attention(model):
        raise UserError(
            f"{model.name} does not use transformers' shared SDPA attention, so its attention "
            "cannot be captured. Leave attention_layers empty; hidden states still work."
        )
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    fired = set()

    def noting(layer: int) -> AttentionTap:
        def tap(attended: Attended) -> None:
            fired.add(layer)
            taps[layer](attended)

        return tap

    by_module = {module: noting(layer) for layer in taps for module in model.blocks[layer].modules()}
    with _implementation(model, _NAME, _attention, _taps, by_module):
        yield
    if silent := sorted(taps.keys() - fired):
        raise SilentHookError(f"{model.name} ran no attention in blocks {silent}.")
