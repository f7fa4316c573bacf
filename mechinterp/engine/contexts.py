"""What a batch has read so far: the interface, the plain way to hold it, and the choice of a faster one."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from mechinterp.accel import graphs
from mechinterp.accel.agreement import agrees
from mechinterp.accel.cache import new_cache
from mechinterp.accel.slots import EditedPrompts, Pass, SlotContext
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine import stock
from mechinterp.engine.inside_attention import can_tap_attention

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_CHECKED_POSITIONS = 6


class Context(Protocol):
    refills: bool  # True if `prefill` may be called again, to add rows

    def prefill(
        self, prompts: Sequence[stock.Tokens], rows: list[int], edited: EditedPrompts | None = None
    ) -> None:
        """Give the i-th new row prompts[rows[i]], but for its last position, which is its first step's."""

    def step(self, inputs: stock.Inputs, run: Pass | None = None) -> Float[Tensor, "item output"]:
        """Read one more position a row, through `run` if the pass is more than a call of the stack."""

    def keep(self, rows: list[int], not_finite: bool = False) -> None:
        """Go on with these rows, in this order. `not_finite` says that one of the others holds NaN."""


class PaddedContext:
    """transformers' own cache and masks, which suit every stack. Prompts are padded on the left.

    With `whole_prompts`, they are read in the first step, as under `generate`, and each needs its own row.
    """

    refills = False

    def __init__(self, model: Backbone, whole_prompts: bool = False) -> None:
        self._model, self._whole_prompts = model, whole_prompts
        self._cache = (DynamicCache if whole_prompts else new_cache)(config=model.stack.config)
        self._unread: stock.Inputs | None = None

    def _arguments(self, inputs: stock.Inputs) -> dict[str, Any]:
        cached = {"past_key_values": self._cache, "use_cache": True}
        return stock.arguments(self._model, inputs, self._mask) | cached

    def prefill(
        self, prompts: Sequence[stock.Tokens], rows: list[int], edited: EditedPrompts | None = None
    ) -> None:
        inputs, self._mask = (x[:, :-1] for x in stock.left_padded(self._model, prompts))
        if self._whole_prompts:
            self._unread = inputs
            return
        if inputs.shape[1] and edited:
            positions = self._mask.cumsum(1).cpu() - 1
            edited.run(
                self._arguments(inputs), torch.arange(len(prompts))[:, None].expand_as(positions), positions
            )
        elif inputs.shape[1]:
            self._model.stack(**self._arguments(inputs))
        self.keep(rows)

    def step(self, inputs: stock.Inputs, run: Pass | None = None) -> Float[Tensor, "item output"]:
        if self._unread is not None:
            inputs, self._unread = torch.cat([self._unread, inputs], 1), None
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        arguments = self._arguments(inputs)
        return (run(arguments) if run else self._model.stack(**arguments)[0])[:, -1]

    def keep(self, rows: list[int], not_finite: bool = False) -> None:
        kept = self._mask.new_tensor(rows)
        if self._mask.shape[1]:
            self._cache.reorder_cache(kept)
        self._mask = self._mask[kept]


def _slots_agree(model: Backbone, embeds: Float[Tensor, "position width"], graphed: bool) -> bool:
    def trial(context: Context) -> Tensor:
        """Two prompts of unequal length that open alike, for two steps."""
        longer = embeds[-_CHECKED_POSITIONS:]
        shorter = torch.cat([longer[: len(longer) // 3], longer[-3:]])[: max(1, len(longer) - 1)]
        context.prefill([longer, shorter], [1, 0])
        return torch.stack([context.step(longer[[t % len(longer), -1], None]).clone() for t in range(2)])

    return agrees(
        model.stack,
        "CUDA graphs" if graphed else "the fast cache",
        lambda: trial(SlotContext(model.stack, 2 * _CHECKED_POSITIONS if graphed else None)),
        lambda: trial(PaddedContext(model)),
        _TOLERANCE[model.dtype],
    )


def attends_plainly(model: Backbone, embeds: Float[Tensor, "position width"]) -> bool:
    """Whether causal attention is all that joins positions, so that they may be laid out in any way.

    `embeds` is any prompt, for the check.
    """
    layers = DynamicCache(config=model.stack.config).layers
    full_attention = all(type(layer) is DynamicLayer for layer in layers)
    return full_attention and can_tap_attention(model) and _slots_agree(model, embeds, False)


def fastest_context(model: Backbone, embeds: Float[Tensor, "position width"], longest: int) -> Context:
    """No row will pass `longest` positions."""
    if not attends_plainly(model, embeds):
        return PaddedContext(model)
    graphed = graphs.recorder_of([model.stack], model.device) and _slots_agree(model, embeds, True)
    return SlotContext(model.stack, longest if graphed else None)


def frame_graphs(model: Backbone) -> graphs.RowGraphs | None:
    """For the later codebooks of each frame."""
    recorder = graphs.recorder_of([x for x in model.stepping_parts if x is not model.head], model.device)
    return graphs.RowGraphs(recorder) if recorder else None
