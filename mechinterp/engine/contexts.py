"""Choosing how to hold a batch. A fast way is used only after it has agreed with the plain one."""

import warnings
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine import graphs
from mechinterp.engine.attention import can_tap_attention
from mechinterp.engine.hooks import Hooks
from mechinterp.engine.padded import PaddedContext
from mechinterp.engine.slots import SlotContext

Context = PaddedContext | SlotContext
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_CHECKED_POSITIONS = 6
_verdicts: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()


def _trial(model: Backbone, context: Context, embeds: Float[Tensor, "position width"]) -> Tensor:
    """Two prompts of unequal length, for two steps."""
    context.add([embeds, embeds[: max(1, len(embeds) // 2)]], [1, 0])
    steps = (embeds[[t % len(embeds), -1], None] for t in range(2))
    return torch.stack(
        [context.step(x, Hooks(model), [0, 1], [t, t]).float().clone() for t, x in enumerate(steps)]
    )


def _agrees(model: Backbone, embeds: Float[Tensor, "position width"], graphed: bool) -> bool:
    verdicts = _verdicts.setdefault(model.stack, {})
    if graphed not in verdicts:
        embeds = embeds[-_CHECKED_POSITIONS:]
        plain = _trial(model, PaddedContext(model), embeds)
        if not plain.isfinite().all():
            return False  # the sampler will say what is wrong
        try:
            fast = _trial(model, SlotContext(model, 2 * _CHECKED_POSITIONS if graphed else None), embeds)
            error = float((fast - plain).norm() / plain.norm())
            fault = None if error <= _TOLERANCE[model.dtype] else f"it differs by {error:.1%}"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, KeyError, TypeError, ValueError) as failure:
            fault = str(failure).partition("\n")[0]
        if fault:
            way = "CUDA graphs" if graphed else "the fast cache"
            warnings.warn(f"{model.name} will run slower, without {way}: {fault}", stacklevel=2)
        verdicts[graphed] = fault is None
    return verdicts[graphed]


def new_context(
    model: Backbone, hooks: Hooks, embeds: Float[Tensor, "position width"], longest: int
) -> Context:
    """`embeds` is any prompt, for the check. No row will pass `longest` positions."""
    full_attention = all(
        type(layer) is DynamicLayer for layer in DynamicCache(config=model.stack.config).layers
    )
    if hooks.detours or not (full_attention and can_tap_attention(model) and _agrees(model, embeds, False)):
        return PaddedContext(model)
    # A replay would pass by any hook that the user has put on the stack. transformers' own lie idle here.
    hooked = any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for part in model.stack.modules()
        for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
    )
    graphed = not hooked and graphs.recorder_for(model.device) and _agrees(model, embeds, True)
    return SlotContext(model, longest if graphed else None)
