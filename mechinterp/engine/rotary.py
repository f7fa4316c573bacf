"""How each block turns its queries and keys with their position. It is found by trial, never by name."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from mechinterp.accel.agreement import TOLERANCE, noise, relative_error
from mechinterp.accel.attention import intercepting
from mechinterp.backbones.protocol import Backbone

Heads = Float[Tensor, "*site head width"]
_FREQUENCIES, _TRIAL_POSITION = "inv_freq", 200


class Rotation(NamedTuple):
    """Pairs of coordinates turn, each at its own frequency. Without an `owner` of those, none does."""

    owner: nn.Module | None = None
    buffer: str = ""  # read at each use, since some models change it with the length
    interleaved: bool = False  # a pair is two neighbours, not one from each half

    def turned(self, x: Heads, by: Shaped[Tensor, "*#site"], gain: float = 1.0) -> Heads:
        """As if `by` positions later, in float32."""
        if self.owner is None:
            return x.float()
        angles = by.to(x.device).float()[..., None, None] * getattr(self.owner, self.buffer).float()
        turning, rest = x.float().tensor_split([2 * angles.shape[-1]], -1)
        axis, shape = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
        (a, b), cosines, sines = turning.unflatten(-1, shape).unbind(axis), angles.cos(), angles.sin()
        pairs = torch.stack([a * cosines - b * sines, b * cosines + a * sines], axis)
        return torch.cat([gain * pairs.flatten(-2), rest], -1)

    @property
    def gain(self) -> float:
        """By which the model scales what it turns, as YaRN does."""
        return float(getattr(self.owner, self.buffer.replace(_FREQUENCIES, "attention_scaling"), 1))


_rotations: WeakKeyDictionary[nn.Module, list[Rotation | None]] = WeakKeyDictionary()


def layer_of_parts(model: Backbone) -> dict[nn.Module, int]:
    return {part: layer for layer, block in enumerate(model.blocks) for part in block.modules()}


def _found(model: Backbone) -> list[Rotation | None]:
    """One token, alone, at two positions. It attends only to itself, so only rotation can tell them apart."""
    candidates = [
        Rotation(module, name, interleaved)
        for module in model.stack.modules()
        for name, _ in module.named_buffers(recurse=False)
        if name.endswith(_FREQUENCIES) and "original" not in name
        for interleaved in (False, True)
    ]
    later = torch.tensor(min(_TRIAL_POSITION, (model.max_positions or _TRIAL_POSITION) // 2))
    found: list[Rotation | None] = [None] * len(model.blocks)
    layer_of, tolerance = layer_of_parts(model), TOLERANCE[model.dtype]

    def compare(attend: Callable, module: nn.Module, *given: Any, **named: Any) -> Any:
        keys, values = given[1][:, :, 0], given[2][:, :, 0]
        if relative_error(values[1], values[0]) > tolerance:  # positions are added to the stream
            found[layer_of[module]] = None if candidates else Rotation()
        else:
            fitting = [x for x in candidates if 2 * len(getattr(x.owner, x.buffer)) <= keys.shape[-1]]
            errors = {x: relative_error(x.turned(keys[0], later), keys[1]) for x in (Rotation(), *fitting)}
            best = min(errors, key=errors.__getitem__)
            found[layer_of[module]] = best if errors[best] <= tolerance else None
        return attend(module, *given, **named)

    embeds = (noise(1, 1, model.stack_config.hidden_size) / 8).expand(2, -1, -1).to(model.device, model.dtype)
    positions = torch.stack([0 * later, later])[:, None].to(model.device)
    with intercepting(model.stack, compare):
        model.stack(inputs_embeds=embeds, position_ids=positions, use_cache=False)
    return found


def rotations_of(model: Backbone) -> list[Rotation | None]:
    """For each block, or None where none fits. The first call runs the trial, so make it outside any pass."""
    if model.stack not in _rotations:
        with model.as_loaded.restored(), torch.no_grad():
            _rotations[model.stack] = _found(model)
    return _rotations[model.stack]
