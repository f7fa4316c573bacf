"""Edits that ask a model for more or fewer copies: by moving its clock, or by moving a count in its state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine import batching
from mechinterp.engine.edits import shift_text, steer
from mechinterp.engine.hooks import Edit, Intervention
from mechinterp.engine.inside_attention import can_tap_attention
from mechinterp.engine.points import INPUT, OUTPUT, ROTATED_KEYS, Point
from mechinterp.engine.reading import activations
from mechinterp.engine.rotary import rotations_of
from mechinterp.engine.sites import ALL_FRAMES, NO_END, Sites
from mechinterp.experiments.circuit.sentences import Sentence
from mechinterp.experiments.circuit.verdict import ASKED, CLOCK, COUNTER, KEYS, POSITIONS, SAID
from mechinterp.take import Take

_COPIES_LATER = 2
_TAKE_LENGTHS = 2  # for which position codes are read


class Dial(NamedTuple):
    moves: str
    layers: list[int]
    vector: list[float] | None = None  # a counter's, for one more copy

    @property
    def mechanism(self) -> str:
        return CLOCK if self.moves in (KEYS, POSITIONS) else COUNTER

    @property
    def site(self) -> dict:
        place = {KEYS: ROTATED_KEYS, POSITIONS: INPUT}.get(self.moves, OUTPUT)
        return {
            "place": place,
            "layers": self.layers,
            "positions": "text" if self.moves == KEYS else "frames",
        }

    def edits(self, sentence: Sentence, copies: float) -> list[Intervention]:
        if self.moves == KEYS:
            return [shift_text(self.layers, sentence.first_moved_character, copies * sentence.period)]
        if self.moves == POSITIONS:
            return [_set_back(sentence, round(copies * sentence.period))]
        return [steer(self.layers[0], ALL_FRAMES, copies * np.array(self.vector))]


def _set_back(sentence: Sentence, frames: int) -> Edit:
    """For positions that are added to the input: give each frame of the run that of an earlier frame.

    With one frame said over and over, the first block's inputs differ by their position codes alone.
    """
    model, take, name = sentence.model, sentence.spoken.take, str(Point(0, INPUT))
    room = batching.frames_of_room(model, model.prompt_as_loaded(take.text))
    same = np.repeat(take.frames[:1], int(min(_TAKE_LENGTHS * len(take.frames) + abs(frames), room)), 0)
    codes = activations(model, replace(take, frames=same), [name])[name]

    def change(states: Float[Tensor, "site width"], sites: Sites) -> Tensor:
        now, then = (codes[x.clamp(1, len(codes) - 1)] for x in (sites.frames, sites.frames - frames))
        return states + then - now

    return Edit(name, range(max(sentence.first_moved_frame, 1), NO_END), change)


def clock_dials(model: Backbone, reading: Sequence[int]) -> list[Dial]:
    """The keys of each rotary block, of the `reading` ones together and of all; and any position codes."""
    rotations = rotations_of(model) if can_tap_attention(model) else []
    rotary = [layer for layer, rotation in enumerate(rotations) if rotation and rotation.owner]
    groups = dict.fromkeys(map(tuple, [*([x] for x in rotary), [x for x in rotary if x in reading], rotary]))
    return [*(Dial(KEYS, list(layers)) for layers in groups if layers), Dial(POSITIONS, [0])]


def _mean_states(
    sentence: Sentence, take: Take, frames: slice, edits: Sequence[Intervention] = ()
) -> Float[Tensor, "layer width"]:
    """The last block's output is left out: nothing can count with it, and it holds the choice itself."""
    names = [str(Point(layer, OUTPUT)) for layer in range(max(len(sentence.model.blocks) - 1, 1))]
    found = activations(sentence.model, replace(take, frames=take.frames[: frames.stop]), names, edits)
    return torch.stack([states[frames].float().mean(0) for states in found.values()])


def _asked(sentence: Sentence) -> Float[Tensor, "layer width"]:
    """The same frames at the same times, under texts with more and fewer copies, long before either ends."""
    take, early = sentence.spoken.take, slice(0, max(sentence.first_moved_frame, 1))
    fewer, more = (
        _mean_states(sentence, replace(take, text=x.text), early) for x in (sentence.fewer, sentence.more)
    )
    return (more - fewer) / (sentence.more.k - sentence.fewer.k)


def _said(sentence: Sentence, clock: Dial) -> Float[Tensor, "layer width"]:
    """The same frames with more copies said before them, and the clock set back by the time they took."""
    assert sentence.decision
    take, cuts = sentence.decision.take, sentence.decision.cuts
    added = take.frames[cuts[0] : cuts[_COPIES_LATER]]
    later = replace(take, frames=np.insert(take.frames, cuts[0], added, 0))
    first, stop = cuts[sentence.first_moved], cuts[sentence.item.k - 2]
    held = clock.edits(sentence, len(added) / sentence.period)
    moved = _mean_states(sentence, later, slice(first + len(added), stop + len(added)), held)
    return (_mean_states(sentence, take, slice(first, stop)) - moved) / _COPIES_LATER


def counter_dials(sentences: Sequence[Sentence], clock: Dial, clock_works: bool) -> list[Dial]:
    """At each block, what one more copy to go does to the state, when time is the same.

    Beside a clock that works, the copies asked for may be only the time that it is set to.
    """
    vectors = {SAID: [_said(x, clock) for x in sentences if x.decision]}
    if not clock_works:
        vectors[ASKED] = [_asked(x) for x in sentences]
    return [
        Dial(moves, [layer], vector)
        for moves, each in vectors.items()
        if each
        for layer, vector in enumerate(torch.stack(each).mean(0).tolist())
    ]
