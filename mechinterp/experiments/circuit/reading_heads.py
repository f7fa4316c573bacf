"""The heads that read the text: the fewest that, cut off from it, cost nearly as much as all do."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.backbones.protocol import Backbone
from mechinterp.circuit.head_sets import Head, HeadSet, smallest_set
from mechinterp.circuit.measure import Measure
from mechinterp.engine.hooks import Edit
from mechinterp.engine.points import SCORES, Point
from mechinterp.engine.sites import ALL_FRAMES, Sites
from mechinterp.engine.teacher import checked_frames, teacher_force
from mechinterp.take import Take

_SHARE = 0.9


def moving_attention(model: Backbone, takes: Sequence[Take]) -> Float[Tensor, "layer head"]:
    """The share of a head's attention that moves over the text. One that rests on a token has 0."""
    captures = teacher_force(model, takes, attention_layers=range(len(model.blocks)))
    each = [(x.attention - x.attention.mean(2, keepdim=True)).relu().sum(3).mean(2) for x in captures]
    return torch.stack(each).mean(0).cpu()


def _cut_off(heads: Sequence[Head], text: Sequence[int]) -> list[Edit]:
    def hide(own: list[int], scores: Float[Tensor, "site head key"], sites: Sites) -> Tensor:
        hidden = torch.zeros_like(scores[0], dtype=torch.bool)
        hidden[torch.tensor(own)[:, None], [x for x in text if x < scores.shape[2]]] = True
        return scores.masked_fill(hidden, torch.finfo(scores.dtype).min)

    return [
        Edit(str(Point(layer, SCORES)), ALL_FRAMES, partial(hide, [h for at, h in heads if at == layer]))
        for layer in {layer for layer, _ in heads}
    ]


def _mean_probability(frames: Tensor, logits: Float[Tensor, "frame token"]) -> Float[Tensor, ""]:
    """Not its logarithm, which one frame made impossible would rule."""
    return logits.softmax(1).gather(1, frames[:, :1]).mean()


def reading_heads(model: Backbone, takes: Sequence[Take]) -> tuple[HeadSet, pd.DataFrame]:
    """On takes of ordinary text. Effects are falls in the mean probability of their frames."""
    moving = moving_attention(model, takes)
    measures = [Measure(model, x, partial(_mean_probability, checked_frames(model, x))) for x in takes]
    replays = [measure.replay() for measure in measures]

    def value(heads: Sequence[Head]) -> float:
        pairs = zip(measures, replays, strict=True)
        return sum(
            float(x.under_each([_cut_off(heads, r.prompt.text_positions)], r)) for x, r in pairs
        ) / len(takes)

    plain, count = value([]), moving.shape[1]
    ranked = [divmod(place, count) for place in moving.ravel().argsort(descending=True, stable=True).tolist()]
    found = smallest_set(ranked, lambda heads: max(plain - value(heads), 0), _SHARE)
    rows = [
        (*head, float(moving[head]), head in found.heads,
         (plain - value([head])) / found.effect_of_all if head in found.heads else None)
        for head in ranked
    ]  # fmt: skip
    return found, pd.DataFrame(rows, columns=["layer", "head", "moving_attention", "reads", "lost_alone"])
