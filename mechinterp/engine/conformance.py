"""Checks that an adapter and the engine agree on a real checkpoint. Each takes a few short passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.backbones.protocol import Backbone, Model
from mechinterp.engine.attention import Attended, attention_taps
from mechinterp.engine.control import opening_with
from mechinterp.engine.decode import Job
from mechinterp.engine.edits import patch
from mechinterp.engine.hooks import Edit, SilentHookError
from mechinterp.engine.inside_attention import can_tap_attention
from mechinterp.engine.points import ATTENTION_OUT, HEADS, INPUT, MLP_OUT, OUTPUT, Point
from mechinterp.engine.reading import activations
from mechinterp.engine.render import render
from mechinterp.engine.scheduling import generate_batches
from mechinterp.engine.sites import Sites
from mechinterp.engine.sublayers import layouts_of
from mechinterp.engine.teacher import sequence_of, teacher_force
from mechinterp.errors import UserError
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
    width = model.stack_config.hidden_size
    states = torch.full((len(layers), len(takes), FRAMES, width), torch.nan)

    def keep(slot: int, seen: Tensor, sites: Sites) -> Tensor:
        states[slot, sites.takes.cpu(), sites.frames.cpu()] = seen.float().cpu()
        return seen

    jobs = [Job(take.id, take.text, 0, FRAMES, opening_with(take.frames)) for take in takes]
    taps = [Edit(layer, range(FRAMES), partial(keep, slot)) for slot, layer in enumerate(layers)]
    list(generate_batches(model, jobs, Sampling(temperature=0), [*edits, *taps]))
    return states


def _weights(model: Backbone, takes: list[Take]) -> Outcome:
    weights = {weight: name for part in model.stepping_parts for name, weight in part.named_parameters()}
    for weight, name in weights.items():
        if weight.is_meta or not weight.sum(dtype=torch.float32).isfinite():
            return False, f"{name} is empty, NaN or infinite"
    for name, buffer in (pair for part in model.stepping_parts for pair in part.named_buffers()):
        if buffer.is_meta or buffer.isnan().any():  # a mask may be infinite
            return False, f"{name} is empty or NaN"
    return bool(weights), f"{sum(weight.numel() for weight in weights):,} values, all finite"


def _paths_agree(model: Backbone, takes: list[Take]) -> Outcome:
    last = len(model.blocks) - 1
    captures = {
        capture.take.id: capture.hidden[0].float().cpu() for capture in teacher_force(model, takes, [last])
    }
    forced = torch.stack([captures[take.id] for take in takes])
    variation = max((forced - forced.mean(1, keepdim=True)).norm(), 1e-2 * forced.norm())
    error = float((_stepwise(model, takes, [last], [])[0] - forced).norm() / variation)
    return error <= _TOLERANCE[model.dtype], f"they differ by {error:.1e} of the states' variation"


def _unmoved(model: Backbone, take: Take, edits: list[Edit], layers: Sequence[int] = ()) -> str | None:
    """What went wrong, unless each edit moves the final states, from its own first frame."""
    # One batch, so that they share their prompt.
    edits = [replace(edit, take=1 + i) for i, edit in enumerate(edits)]
    captures = teacher_force(model, [take] * (1 + len(edits)), layers, (), edits, True)
    before, *edited = (cast(Tensor, capture.final).float() for capture in captures)
    for edit, after in zip(edits, edited, strict=True):
        change = (after - before).norm(dim=-1) / before.norm(dim=-1)
        # Experts round differently when an edit reroutes other frames, so earlier ones need not be identical.
        moved = (
            change[_EDITED.start : _EDITED.stop].min() > _EDIT_OVER_ROUNDING * change[: _EDITED.start].max()
        )
        if not (moved and change.isfinite().all()):
            return (
                f"an edit of frames {list(_EDITED)} at {edit.layer} changed frames 0 to 7 by "
                f"{change.round(decimals=3).tolist()}"
            )
    return None


def _hooks_fire(model: Backbone, takes: list[Take]) -> Outcome:
    depth = len(model.blocks)
    edit = Edit(str(Point(depth // 2, OUTPUT)), _EDITED, lambda states, sites: states.roll(1, -1))
    fault = _unmoved(model, takes[0], [edit], range(depth))
    return not fault, fault or f"all {depth} blocks answer, and an edit starts at its own frame"


def _places(model: Backbone, takes: list[Take]) -> Outcome:
    """A name that cannot be proved is refused when it is used, so it need not stop a study."""
    layouts = layouts_of(model)
    proved, refused = ([i for i, x in enumerate(layouts) if bool(x) == wanted] for wanted in (True, False))
    refusal = f"{ATTENTION_OUT} and {MLP_OUT} are refused in blocks {refused}, where they do not"
    if not proved:
        return None, refusal
    *names, heads = (str(Point(proved[len(proved) // 2], x)) for x in (INPUT, ATTENTION_OUT, MLP_OUT, HEADS))
    with suppress(UserError, SilentHookError):
        names += activations(model, takes[0], [heads])

    def push(states: Tensor, sites: Sites) -> Tensor:
        return 100 * (states.roll(1, -1) + torch.linspace(-1, 1, states.shape[-1]).to(states))

    if fault := _unmoved(model, takes[0], [Edit(name, _EDITED, push) for name in names]):
        return False, fault
    if refused:
        return None, refusal
    return True, f"in all {len(proved)} blocks, edited or not, and an edit at each place moves the output"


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
    if not (output.any() and np.isfinite(output).all()):
        return False, f"{FRAMES} frames give {len(output)} samples, which are all zero or not all finite"
    return True, f"{FRAMES} frames give {len(output)} samples"


_CHECKS: dict[str, Callable[[Backbone, list[Take]], Outcome]] = {
    "weights are whole": _weights,
    "stepwise equals teacher-forced": _paths_agree,
    "hooks fire": _hooks_fire,
    "sublayers add up": _places,
    "self-patch is exact": _self_patch,
    "attention sums to 1": _attention_sums,
    "frames decode": _decodes,
}


def conformance(model: Backbone, texts: list[str]) -> Iterator[Check]:
    """Each check in turn, up to the first that fails. `texts` should differ in length.

    They check the model as it was loaded, and fire no hook of the user's.
    """
    if not texts:
        raise UserError("The checks need at least one text.")
    rng = np.random.default_rng(0)
    frames = np.stack([rng.choice(ids, (len(texts), FRAMES)) for ids in model.ordinary_ids], -1)
    takes = [Take(str(i), text, frames[i].squeeze()) for i, text in enumerate(texts)]
    for name, check in _CHECKS.items():
        try:
            with model.as_loaded.restored():
                passed, detail = check(model, takes)
        except SilentHookError as error:
            passed, detail = False, str(error)
        yield Check(name, passed, detail)
        if passed is False:
            return


def require_conformance(model: Model, texts: Sequence[str]) -> None:
    """The checks on the two shortest texts. Without them a broken adapter gives plausible numbers."""
    for check in conformance(model, sorted(texts, key=len)[:2]) if isinstance(model, Backbone) else ():
        if check.passed is False:
            raise UserError(
                f"{model.name} fails the check that {check.check}: {check.detail}. Nothing was run."
            )
