"""What a block's attention and MLP add to the residual stream. It is found by trial, never by name.

One pass finds the parts whose outputs sum to what the block adds. A second edits them, and the
block's output must then move by exactly those edits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations, product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechinterp.accel.agreement import noise
from mechinterp.accel.fused_blocks import called_part
from mechinterp.backbones.protocol import Backbone

ATTENTION_NAMES = ("self_attn", "attn", "self_attention", "attention")
_ROUNDINGS = 4  # each of which may cost a unit in the last place
_TRIAL_SHAPE = 2, 3
States = Float[Tensor, "*site width"]


class Sublayer(NamedTuple):
    """It adds the sum of these parts' outputs, times the block's attribute `scale` if there is one."""

    parts: tuple[str, ...]  # in the order that they run; shared experts make two
    scale: str | None

    def added(self, block: nn.Module, outputs: Sequence[States]) -> States:
        total = sum(outputs[1:], outputs[0])
        return total * getattr(block, self.scale) if self.scale else total


class Layout(NamedTuple):
    kind: type  # of the block
    attention: Sublayer
    mlp: Sublayer


class _Trace(NamedTuple):
    before: States
    after: States
    outputs: dict[str, States]  # of the block's parts, in the order that they finish


_layouts: WeakKeyDictionary[nn.Module, list[Layout | None]] = WeakKeyDictionary()


def first_of(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and value else value


def with_first(value: Any, first: Tensor) -> Any:
    return (first, *value[1:]) if isinstance(value, tuple | list) else first


@contextmanager
def attached(block: nn.Module, sublayer: Sublayer, through: Callable[[States], States]) -> Iterator[None]:
    """Have the block add `through(x)` to the stream where it would add x."""
    held: list[States] = []

    def hook(_: nn.Module, __: tuple, output: Any) -> Any:
        own = first_of(output)
        if len(held) + 1 < len(sublayer.parts):
            held.append(own)
            return output
        others = [x.reshape_as(own) for x in held]
        held.clear()
        added = sublayer.added(block, [*others, own])
        changed = through(added)
        if sublayer.scale or others:
            undone = changed / (getattr(block, sublayer.scale) if sublayer.scale else 1) - sum(others)
            changed = own.where(changed == added, undone)  # so that what is not edited is not rounded
        return with_first(output, changed)

    with ExitStack() as handles:
        for part in sublayer.parts:
            handles.enter_context(called_part(block, part).register_forward_hook(hook))
        yield


def _traced(model: Backbone) -> tuple[list[_Trace | None], States]:
    """Each block's trace on noise, and the final states."""
    width, seen = model.stack_config.hidden_size, [dict[str, Tensor]() for _ in model.blocks]
    embeds = noise(*_TRIAL_SHAPE, width) / 8

    def keep(found: dict[str, Tensor], name: str, *given: Any) -> None:
        x = first_of(given[-1])
        if isinstance(x, Tensor) and x.shape[-1:] == (width,) and x.numel() == embeds.numel():
            found[name] = x.reshape(embeds.shape).clone()  # some blocks flatten rows; some add in place

    with ExitStack() as handles:
        for block, found in zip(model.blocks, seen, strict=True):
            handles.enter_context(block.register_forward_pre_hook(partial(keep, found, "<input>")))
            for name, part in block.named_modules():
                handles.enter_context(part.register_forward_hook(partial(keep, found, name)))
        final = model.stack(inputs_embeds=embeds.to(model.device, model.dtype), use_cache=False)[0]
    return [
        _Trace(x.pop("<input>"), x.pop(""), x) if {"<input>", ""} <= x.keys() else None for x in seen
    ], final


def _adds_up(trace: _Trace, *added: States) -> bool:
    """To within rounding, value by value: a norm would let one huge coordinate hide the rest."""
    terms = torch.stack([trace.before, *(x.reshape_as(trace.before) for x in added), -trace.after]).double()
    bound = _ROUNDINGS * torch.finfo(added[0].dtype).eps * terms[:-1].abs().sum(0)
    return bool(terms.isfinite().all() and (terms.sum(0).abs() <= bound).all())


def _candidates(block: nn.Module, trace: _Trace) -> Iterator[Layout]:
    order, outputs = list(trace.outputs), trace.outputs
    attention = [i for i, name in enumerate(order) if name.partition(".")[0] in ATTENTION_NAMES]
    if not attention:
        return
    # Of parts that pass one value on, the outermost: it comes after any hook of the user's on the others.
    names = [
        name
        for i, name in enumerate(order)
        if i >= attention[0] and not any(torch.equal(outputs[name], outputs[x]) for x in order[i + 1 :])
    ]
    scales = [None, *(name for name, value in vars(block).items() if isinstance(value, float) and value)]
    for count, scale in product((2, 3), scales):
        for first, *rest in combinations(names, count):
            if order.index(rest[0]) > attention[-1]:
                yield Layout(type(block), Sublayer((first,), scale), Sublayer(tuple(rest), scale))


def _found(block: nn.Module, trace: _Trace | None) -> Layout | None:
    if trace is not None:
        for layout in _candidates(block, trace):
            sublayers = layout.attention, layout.mlp
            if _adds_up(trace, *(x.added(block, [trace.outputs[p] for p in x.parts]) for x in sublayers)):
                return layout
    return None


def _proved(model: Backbone) -> list[Layout | None]:
    traces, plain = _traced(model)
    found = [_found(block, trace) for block, trace in zip(model.blocks, traces, strict=True)]
    written: list[list[States]] = [[] for _ in found]

    def edit(layer: int, stream: States, added: States) -> States:
        """As large as the stream, so that rounding cannot hide its loss."""
        written[layer].append(added + stream.roll(1 + len(written[layer]), -1).reshape_as(added))
        return written[layer][-1].clone()

    with ExitStack() as handles:
        for layer, (block, trace, layout) in enumerate(zip(model.blocks, traces, found, strict=True)):
            if trace and layout:
                for sublayer in (layout.attention, layout.mlp):
                    handles.enter_context(attached(block, sublayer, partial(edit, layer, trace.before)))
        edited, final = _traced(model)
    moved = bool(final.isfinite().all()) and not torch.equal(final, plain)
    return [
        layout if moved and trace and len(edits) == 2 and _adds_up(trace, *edits) else None
        for layout, trace, edits in zip(found, edited, written, strict=True)
    ]


def layouts_of(model: Backbone) -> list[Layout | None]:
    """For each block as it was loaded, or None where it cannot be proved. The trial runs once a model."""
    if model.stack not in _layouts:
        with model.as_loaded.restored(), torch.no_grad():
            try:
                _layouts[model.stack] = _proved(model)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, ValueError):  # a stack that needs more than embeddings
                _layouts[model.stack] = [None] * len(model.blocks)
    return _layouts[model.stack]
