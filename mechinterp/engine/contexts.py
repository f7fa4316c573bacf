"""What a batch has read so far: the interface, the plain way to hold it, and the choice of a faster one."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mechinterp.accel import graphs
from mechinterp.accel.agreement import agrees
from mechinterp.accel.attention import implementation, scale_of
from mechinterp.accel.cache import new_cache
from mechinterp.accel.slots import EditedPrompts, Pass, SlotContext
from mechinterp.accel.watch import Watch
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine import stock
from mechinterp.engine.hooks import SilentHookError
from mechinterp.engine.inside_attention import can_tap_attention
from mechinterp.errors import UserError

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

    def attention(self, length: int) -> Float[Tensor, "item head position"]:
        """The watched heads' weights in the last step, on each row's first `length` positions."""

    def crop(self, lengths: dict[int, int]) -> None:
        """Have each of these rows hold only its first so many positions."""

    def keep(self, rows: list[int], not_finite: bool = False) -> None:
        """Go on with these rows, in this order. `not_finite` says that one of the others holds NaN."""


class PaddedContext:
    """transformers' own cache and masks, which suit every stack. Prompts are padded on the left.

    With `whole_prompts`, they are read in the first step, as under `generate`, and each needs its own row.
    """

    refills = False

    def __init__(self, model: Backbone, whole_prompts: bool = False, watch: Watch | None = None) -> None:
        self._model, self._whole_prompts, self._watch = model, whole_prompts, watch
        self._scores: dict[int, Float[Tensor, "item key"]] = {}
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
        self._scores.clear()
        with implementation(self._model.stack, self._attend, masked=True) if self._watch else nullcontext():
            output = run(arguments) if run else self._model.stack(**arguments)[0]
        if self._watch and len(self._scores) < len(self._watch.heads):
            raise SilentHookError(f"{self._model.name} ran no attention in the heads {self._watch.heads}.")
        return output[:, -1]

    def _attend(self, module: nn.Module, query: Tensor, key: Tensor, *rest: Any, **named: Any) -> Any:
        assert self._watch
        self._scores.update(self._watch.scores(module, query, key, scale_of(query, named)))
        return sdpa_attention_forward(module, query, key, *rest, **named)

    def attention(self, length: int) -> Float[Tensor, "item head position"]:
        scores = torch.stack([self._scores[place] for place in sorted(self._scores)], 1)
        weights = scores.masked_fill(self._mask[:, None] == 0, -torch.inf).softmax(2, torch.float32)
        own = (self._mask == 0).sum(1)[:, None, None] + torch.arange(length, device=weights.device)
        return nn.functional.pad(weights, (0, length)).take_along_dim(own, 2)

    def crop(self, lengths: dict[int, int]) -> None:
        held, width = self._mask.sum(1).tolist(), self._mask.shape[1]
        for row, length in lengths.items():
            surplus, held[row] = held[row] - length, length
            for store in (x for layer in self._cache.layers for x in (layer.keys, layer.values)):
                store[row] = store[row].roll(surplus, 1)  # the surplus comes round as padding
            self._mask[row, : width - length] = 0
        if spare := width - max(held):
            self._mask = self._mask[:, spare:]
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[:, :, spare:], layer.values[:, :, spare:]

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
    return _has_full_attention(model) and can_tap_attention(model) and _slots_agree(model, embeds, False)


def _has_full_attention(model: Backbone) -> bool:
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.stack.config).layers)


def require_watchable(model: Backbone) -> None:
    if not (_has_full_attention(model) and can_tap_attention(model)):
        raise UserError(
            f"{model.name} has a sliding window, recurrent blocks or attention code of its own, so its "
            "attention cannot be followed as it decodes."
        )


def require_rewindable(model: Backbone) -> None:
    if not _has_full_attention(model):
        raise UserError(f"{model.name} has a sliding window or recurrent blocks, which cannot be rewound.")
    if not model.refills:
        raise UserError(f"The adapter of {model.name} keeps all rows at one frame, so none can be rewound.")


def watch_of(model: Backbone, heads: Iterable[tuple[int, int]]) -> Watch | None:
    if not (wanted := list(heads)):
        return None
    require_watchable(model)
    blocks, count = len(model.blocks), model.stack_config.num_attention_heads
    for head in wanted:
        if np.shape(head) != (2,) or head[0] not in range(blocks) or head[1] not in range(count):
            raise UserError(
                f"A head of {model.name} is from (0, 0) to {blocks - 1, count - 1}, not {head!r}."
            )
    return Watch(model.blocks, sorted({(block, head) for block, head in wanted}))


def fastest_context(
    model: Backbone, embeds: Float[Tensor, "position width"], longest: int, watch: Watch | None = None
) -> Context:
    """No row will pass `longest` positions."""
    if not attends_plainly(model, embeds):
        return PaddedContext(model, watch=watch)
    graphed = graphs.recorder_of([model.stack], model.device) and _slots_agree(model, embeds, True)
    return SlotContext(model.stack, longest if graphed else None, watch)


def frame_graphs(model: Backbone) -> graphs.RowGraphs | None:
    """For the later codebooks of each frame."""
    recorder = graphs.recorder_of([x for x in model.stepping_parts if x is not model.head], model.device)
    return graphs.RowGraphs(recorder) if recorder else None
