"""Places in a block that can be tapped or edited, under TransformerLens's names."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mechinterp.backbones.protocol import Backbone
from mechinterp.errors import UserError, unknown

INPUT, OUTPUT, PATTERN, HEADS = "hook_resid_pre", "hook_resid_post", "attn.hook_pattern", "attn.hook_z"
_ATTENTION = ("self_attn", "attn", "self_attention", "attention")
_PROJECTION = ("o_proj", "c_proj", "out_proj", "dense")
# For each place: the path from the block, as the names that families give to each step; and
# whether it is that module's input.
_PLACES: dict[str, tuple[tuple[tuple[str, ...], ...], bool]] = {
    INPUT: ((), True),
    HEADS: ((_ATTENTION, _PROJECTION), True),
    "hook_attn_out": ((_ATTENTION, _PROJECTION), False),
    "hook_mlp_out": ((("mlp",),), False),
    OUTPUT: ((), False),
}
_ALIASES = {
    "hook_in": INPUT,
    "hook_out": OUTPUT,
    "attn.hook_out": "hook_attn_out",
    "mlp.hook_out": "hook_mlp_out",
}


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
        if place not in (*_PLACES, default):
            raise unknown("hook point", match[2], [*_PLACES, *_ALIASES])
    if not -depth <= where < depth:
        raise UserError(f"Layer {where} is out of range: {model.name} has 0 to {depth - 1}.")
    return Point(int(where) % depth, place)


def checked_layers(model: Backbone, layers: Sequence[int | str], place: str = OUTPUT) -> list[int]:
    """Block numbers, for a call that stores only `place`."""
    points = [point_of(model, layer, place) for layer in layers]
    if other := [point for point in points if point.place != place]:
        raise UserError(f"This list holds {place} points. For {other[0]}, use mi.activations.")
    return [point.layer for point in points]


def attach(model: Any, point: Point, through: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Pass the [item, position, ...] tensor at `point` through a function, on every forward pass.

    `model` is a backbone, or a flow model, whose `blocks` are its calls.
    """
    (path, is_input), module = _PLACES[point.place], model.blocks[point.layer]
    for names in path:
        children = dict(module.named_children())
        if not (found := [children[name] for name in names if name in children]):
            raise UserError(f"Cannot find {point} in {model.name}: no part is named {' or '.join(names)}.")
        module = found[0]

    def changed(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return (changed(value[0]), *value[1:])
        if point.place != HEADS:
            return through(value)
        heads = model.stack.config.get_text_config().num_attention_heads
        return through(value.unflatten(-1, (heads, -1))).flatten(-2)

    def before(_: nn.Module, inputs: tuple) -> tuple:
        return changed(inputs)

    def after(_: nn.Module, __: tuple, output: Any) -> Any:
        return changed(output)

    return module.register_forward_pre_hook(before) if is_input else module.register_forward_hook(after)
