"""Places in a block that can be tapped or edited, under TransformerLens's names."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor, nn

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.sublayers import ATTENTION_NAMES, Sublayer, attached, first_of, layouts_of, with_first
from mechinterp.errors import UserError, unknown

INPUT, OUTPUT, PATTERN, HEADS = "hook_resid_pre", "hook_resid_post", "attn.hook_pattern", "attn.hook_z"
ATTENTION_OUT, MLP_OUT = "hook_attn_out", "hook_mlp_out"
QUERIES, KEYS, VALUES = "attn.hook_q", "attn.hook_k", "attn.hook_v"
ROTATED_QUERIES, ROTATED_KEYS, SCORES = "attn.hook_rot_q", "attn.hook_rot_k", "attn.hook_attn_scores"
WEIGHINGS = SCORES, PATTERN
BY_HEAD = QUERIES, KEYS, VALUES, ROTATED_QUERIES, ROTATED_KEYS, *WEIGHINGS, HEADS
_PLACES = INPUT, *BY_HEAD, ATTENTION_OUT, MLP_OUT, OUTPUT
_ALIASES = {"hook_in": INPUT, "hook_out": OUTPUT, "attn.hook_out": ATTENTION_OUT, "mlp.hook_out": MLP_OUT}
_PROJECTION_NAMES = ("o_proj", "c_proj", "out_proj", "dense")


class Point(NamedTuple):
    layer: int
    place: str

    def __str__(self) -> str:
        return f"blocks.{self.layer}.{self.place}"


def point_of(model: Backbone, where: int | str, default: str = OUTPUT) -> Point:
    """From a block number (negative counts from the last) or a name like "blocks.2.attn.hook_z"."""
    place, depth = default, len(model.blocks)
    if isinstance(where, str):
        if not (match := re.fullmatch(r"blocks\.(-?[0-9]+)\.(.+)", where)):
            raise UserError(f"A layer is a block number or a name like blocks.0.{default}, not {where!r}.")
        where, place = int(match[1]), _ALIASES.get(match[2], match[2])
        if place not in _PLACES:
            raise unknown("hook point", match[2], [*_PLACES, *_ALIASES])
    elif not isinstance(where, Integral):
        raise UserError(f"A layer is a block number or a name like blocks.0.{default}, not {where!r}.")
    if not -depth <= where < depth:
        raise UserError(f"Layer {where} is out of range: {model.name} has 0 to {depth - 1}.")
    return Point(int(where) % depth, place)


def checked_layers(model: Backbone, layers: Sequence[int | str], place: str = OUTPUT) -> list[int]:
    """Block numbers, for a call that stores only `place`."""
    points = [point_of(model, layer, place) for layer in layers]
    if other := [point for point in points if point.place != place]:
        raise UserError(f"This list holds {place} points. For {other[0]}, use mi.activations.")
    return [point.layer for point in points]


def sublayer_at(model: Backbone, point: Point) -> Sublayer:
    """Of `hook_attn_out` or `hook_mlp_out`. The first call runs the proof, so make it outside any pass."""
    block, layouts = model.blocks[point.layer], layouts_of(model)
    if point.layer < len(layouts) and (layout := layouts[point.layer]) and type(block) is layout.kind:
        return layout.attention if point.place == ATTENTION_OUT else layout.mlp
    raise UserError(
        f"{model.name} has no {point}: that block's output could not be shown to be its input plus what its "
        f"attention and MLP add. Use {Point(point.layer, INPUT)} or {Point(point.layer, OUTPUT)}."
    )


def projection_at(model: Backbone, point: Point) -> nn.Module | None:
    """The layer that gives the queries or the keys, if they have one to themselves."""
    name = {QUERIES: "q_proj", KEYS: "k_proj"}.get(point.place, "")
    attention = (getattr(model.blocks[point.layer], x, None) for x in ATTENTION_NAMES)
    return next((getattr(x, name) for x in attention if hasattr(x, name)), None)


def head_count(model: Backbone, place: str) -> int:
    """Keys and values may have fewer heads, each shared by several."""
    shared = place in (KEYS, ROTATED_KEYS, VALUES) and getattr(
        model.stack_config, "num_key_value_heads", None
    )
    return shared or model.stack_config.num_attention_heads


def _output_projection(model: Backbone, point: Point) -> nn.Module:
    module = model.blocks[point.layer]
    for names in (ATTENTION_NAMES, _PROJECTION_NAMES):
        children = dict(module.named_children())
        if not (found := [children[name] for name in names if name in children]):
            raise UserError(f"Cannot find {point} in {model.name}: no part is named {' or '.join(names)}.")
        module = found[0]
    return module


def attach(model: Any, point: Point, through: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
    """Pass the [item, position, ...] tensor at `point` through a function, on every forward pass.

    Some blocks hold a sublayer's output as [item * position, width]. `model` is a backbone, or a flow
    model, whose `blocks` are its calls.
    """
    block = model.blocks[point.layer]
    if point.place in (ATTENTION_OUT, MLP_OUT):
        return attached(block, sublayer_at(model, point), through)

    def changed(value: Any) -> Any:
        if point.place not in BY_HEAD:
            return with_first(value, through(first_of(value)))
        heads = head_count(model, point.place)
        return with_first(value, through(first_of(value).unflatten(-1, (heads, -1))).flatten(-2))

    if giver := block if point.place == OUTPUT else projection_at(model, point):
        return giver.register_forward_hook(lambda _, __, output: changed(output))
    module = block if point.place == INPUT else _output_projection(model, point)
    return module.register_forward_pre_hook(lambda _, inputs: changed(inputs))
