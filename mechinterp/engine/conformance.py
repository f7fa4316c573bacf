"""Checks that an adapter and the engine agree on a real checkpoint. Each takes a few short passes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.attention import Attended, attention_taps, can_tap_attention
from mechinterp.engine.decode import Request, generate_batches
from mechinterp.engine.edits import patch
from mechinterp.engine.hooks import Edit, SilentHookError, Sites
from mechinterp.engine.render import render
from mechinterp.engine.teacher import sequence_of, teacher_force
from mechinterp.sampling import Sampling
from mechinterp.take import Take

FRAMES, _EDITED = 8, range(3, 5)
# Of the states' variation from frame to frame. A frame out of place gives about 1.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.3}
_EDIT_OVER_ROUNDING = 4
_SUM_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}


class Check(NamedTuple):
    check: str
    passed: bool | None  # None if it does not apply
    detail: str


Outcome = tuple[bool | None, str]


def _stepwise(
    model: Backbone, takes: list[Take], layers: list[int], edits: list[Edit]
) -> Float[Tensor, "layer item frame width"]:
    """Some blocks' outputs while the decode loop is made to write the takes' frames."""
    width = model.stack.config.get_text_config().hidden_size
    states = torch.full((len(layers), len(takes), FRAMES, width), torch.nan)

    def keep(slot: int, seen: Tensor, sites: Sites) -> Tensor:
        states[slot, sites.takes.cpu(), sites.frames.cpu()] = seen.float().cpu()
        return seen

    requests = [Request(take.id, take.text, 0, FRAMES, forced=take.frames) for take in takes]
    taps = [Edit(layer, range(FRAMES), partial(keep, slot)) for slot, layer in enumerate(layers)]
    list(generate_batches(model, requests, Sampling(temperature=0), [*edits, *taps]))
    return states


def _weights(model: Backbone, takes: list[Take]) -> Outcome:
    weights = {name: weight for part in model.stepping_parts for name, weight in part.named_parameters()}
    for name, weight in weights.items():
        if weight.is_meta or not weight.sum(dtype=torch.float32).isfinite():
            return False, f"{name} is empty, NaN or infinite"
    return True, f"{sum(weight.numel() for weight in weights.values()):,} values, all finite"


def _paths_agree(model: Backbone, takes: list[Take]) -> Outcome:
    last = len(model.blocks) - 1
    captures = {
        capture.take.id: capture.hidden[0].float().cpu() for capture in teacher_force(model, takes, [last])
    }
    forced = torch.stack([captures[take.id] for take in takes])
    variation = max((forced - forced.mean(1, keepdim=True)).norm(), 1e-2 * forced.norm())
    error = float((_stepwise(model, takes, [last], [])[0] - forced).norm() / variation)
    return error <= _TOLERANCE[model.dtype], f"they differ by {error:.1e} of the states' variation"


def _hooks_fire(model: Backbone, takes: list[Take]) -> Outcome:
    # One batch, so that the two share their prompt.
    edit = Edit(len(model.blocks) // 2, _EDITED, lambda states, sites: states.roll(1, -1), take=1)
    plain, edited = teacher_force(model, takes[:1] * 2, range(len(model.blocks)), (), [edit], True)
    before, after = (cast(Tensor, capture.final).float() for capture in (plain, edited))
    change = (after - before).norm(dim=-1) / before.norm(dim=-1)
    # Experts round differently when an edit reroutes other frames, so earlier ones need not be identical.
    if not change[_EDITED.start : _EDITED.stop].min() > _EDIT_OVER_ROUNDING * change[: _EDITED.start].max():
        return (
            False,
            f"an edit of frames {list(_EDITED)} changed frames 0 to 7 by {change.round(decimals=3).tolist()}",
        )
    return True, f"all {len(model.blocks)} blocks answer, and an edit starts at its own frame"


def _self_patch(model: Backbone, takes: list[Take]) -> Outcome:
    layer, last = (len(model.blocks) - 1) // 2, len(model.blocks) - 1
    own, plain = _stepwise(model, takes[:1], [layer, last], [])
    (patched,) = _stepwise(model, takes[:1], [last], [patch(layer, range(FRAMES), own[0])])
    error = float((plain - patched).abs().max())
    return error == 0, f"the largest change is {error:g}"


def _attention_sums(model: Backbone, takes: list[Take]) -> Outcome:
    if not can_tap_attention(model):
        return None, "this model's attention cannot be captured"
    prompt, embeds = sequence_of(model, takes[0])
    rows, errors = slice(len(prompt) - 1, len(embeds)), []

    def tap(attended: Attended) -> None:
        weights = attended.weights(0, rows, torch.arange(len(embeds), device=model.device))
        errors.append((weights.sum(-1) - 1).abs().max())

    # A hybrid model has blocks without attention. Capturing one of those is refused when it is asked for.
    with (
        torch.no_grad(),
        suppress(SilentHookError),
        attention_taps(model, dict.fromkeys(range(len(model.blocks)), tap)),
    ):
        model.stack(inputs_embeds=embeds[None], use_cache=False)
    if not errors:
        return False, "no block's attention reached its tap"
    error = float(torch.stack(errors).max())
    return error <= _SUM_TOLERANCE[model.dtype], f"every row of {len(errors)} blocks, within {error:.1e}"


def _decodes(model: Backbone, takes: list[Take]) -> Outcome:
    output = render(model, takes[0])
    if isinstance(output, str):
        return None, "this model writes text"
    return bool(len(output) and np.isfinite(output).all()), f"{FRAMES} frames give {len(output)} samples"


_CHECKS: dict[str, Callable[[Backbone, list[Take]], Outcome]] = {
    "weights are whole": _weights,
    "stepwise equals teacher-forced": _paths_agree,
    "hooks fire": _hooks_fire,
    "self-patch is exact": _self_patch,
    "attention sums to 1": _attention_sums,
    "frames decode": _decodes,
}


def conformance(model: Backbone, texts: list[str]) -> Iterator[Check]:
    """Each check in turn, up to the first that fails. `texts` should differ in length."""
    rng = np.random.default_rng(0)
    frames = np.stack([rng.choice(ids, (len(texts), FRAMES)) for ids in model.ordinary_ids], -1)
    takes = [Take(str(i), text, frames[i].squeeze()) for i, text in enumerate(texts)]
    for name, check in _CHECKS.items():
        try:
            passed, detail = check(model, takes)
        except SilentHookError as error:
            passed, detail = False, str(error)
        yield Check(name, passed, detail)
        if passed is False:
            return
