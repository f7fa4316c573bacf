"""Standing in for a stack's attention, and attention that also gives each row's log-sum-exp."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mechinterp.accel.agreement import TOLERANCE, agrees
from mechinterp.switch import fast_paths_are_on

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float], Float[Tensor, "item head position width"]]
_QUERY_CHUNK, _CHECKED_POSITIONS = 256, 4
_current: ContextVar[Callable] = ContextVar("attention")
_interceptor: ContextVar[Callable | None] = ContextVar("interceptor", default=None)
_MASKED, _UNMASKED = "mechinterp_masked", "mechinterp_unmasked"


def scale_of(query: Tensor, named: dict[str, Any]) -> float:
    """Of the scores, from the keywords that transformers gives an attention function."""
    return named.get("scaling") or query.shape[-1] ** -0.5


def _dispatch(*given: Any, **named: Any) -> Any:
    attend, outer = _current.get(), _interceptor.get()
    return outer(attend, *given, **named) if outer else attend(*given, **named)


AttentionInterface.register(_MASKED, _dispatch)
AttentionInterface.register(_UNMASKED, _dispatch)
AttentionMaskInterface.register(_MASKED, sdpa_mask)


@contextmanager
def implementation(stack: PreTrainedModel, function: Callable, masked: bool) -> Iterator[None]:
    """Have the stack call `function` in place of transformers' SDPA, with its mask if `masked`."""
    token, was = _current.set(function), stack.config._attn_implementation
    stack.config._attn_implementation = _MASKED if masked else _UNMASKED
    try:
        yield
    finally:
        stack.config._attn_implementation = was
        _current.reset(token)


@contextmanager
def intercepting(stack: PreTrainedModel, outer: Callable) -> Iterator[None]:
    """Have the stack call `outer(attend, ...)` where it would call `attend(...)`, whichever that is."""
    token, is_stock = _interceptor.set(outer), stack.config._attn_implementation == "sdpa"
    try:
        with implementation(stack, sdpa_attention_forward, masked=True) if is_stock else nullcontext():
            yield
    finally:
        _interceptor.reset(token)


def attending_with(stack: PreTrainedModel, attend: Attend) -> AbstractContextManager[None]:
    """Have `attend(module, query, key, value, scale)` do the stack's attention, masks included."""

    def replaced(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **named: Any) -> Any:
        scale = scale_of(query, named)
        return attend(module, query, key, value, scale).transpose(1, 2).contiguous(), None

    return implementation(stack, replaced, masked=False)


def _fused(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> tuple[Tensor, Tensor]:
    if query.device.type == "cuda":
        output, log_sum_exp, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, None, True, is_causal=True, scale=scaling
        )
        return output, log_sum_exp[:, :, : query.shape[2]]  # padded to a multiple of 32
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, is_causal=True, scale=scaling
    )


def chunked(
    query: Tensor, key: Tensor, value: Tensor, scaling: float, mask: Tensor | None = None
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


def with_log_sum_exp(
    stack: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float, mask: Tensor | None
) -> tuple[Float[Tensor, "item head position width"], Float[Tensor, "item head position"]]:
    """Causal attention, under `mask` if there is one."""

    def trial(attend: Callable) -> Tensor:
        opening = (x[:1, :, :_CHECKED_POSITIONS] for x in (query, key, value))
        return torch.cat([x.float().ravel() for x in attend(*opening, scaling)])

    fusable = mask is None and value.shape[-1] == key.shape[-1] and fast_paths_are_on()
    if fusable and agrees(
        stack, "fused attention", lambda: trial(_fused), lambda: trial(chunked), TOLERANCE[query.dtype]
    ):
        return _fused(query, key, value, scaling)
    return chunked(query, key, value, scaling, mask)
