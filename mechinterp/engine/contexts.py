"""Choosing how to hold a batch. A fast way is used only after it has agreed with the plain one."""

import warnings
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from mechinterp.accel.agreement import relative_error
from mechinterp.accel.overrides import is_altered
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
    """Two prompts of unequal length that open alike, for two steps."""
    shorter = torch.cat([embeds[: len(embeds) // 3], embeds[-3:]])[: max(1, len(embeds) - 1)]
    context.add([embeds, shorter], [1, 0])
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
            error = relative_error(fast, plain)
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


def attends_plainly(model: Backbone, embeds: Float[Tensor, "position width"]) -> bool:
    """Whether causal attention is all that joins positions, so that they may be laid out in any way.

    `embeds` is any prompt, for the check.
    """
    layers = DynamicCache(config=model.stack.config).layers
    full_attention = all(type(layer) is DynamicLayer for layer in layers)
    return full_attention and can_tap_attention(model) and _agrees(model, embeds, False)


def new_context(
    model: Backbone, plain: bool, embeds: Float[Tensor, "position width"], longest: int
) -> Context:
    """No row will pass `longest` positions."""
    if plain or not attends_plainly(model, embeds):
        return PaddedContext(model)
    # A replay would pass by any hook that the family has put on its stack.
    graphed = (
        not is_altered(model.stack.modules())
        and graphs.recorder_for(model.device)
        and _agrees(model, embeds, True)
    )
    return SlotContext(model, longest if graphed else None)


def frame_graphs(model: Backbone, plain: bool) -> graphs.RowGraphs | None:
    """For the later codebooks of each frame."""
    parts = (part for part in model.stepping_parts if part is not model.head)
    if plain or is_altered(module for part in parts for module in part.modules()):
        return None
    return graphs.RowGraphs(recorder) if (recorder := graphs.recorder_for(model.device)) else None
