"""The exit decision: how many copies the model would say, from one pass and with no sampling.

The model is made to read more copies than its text has. At each copy's end, the likelihood of going on is
compared with that of leaving the run, which gives the chance of leaving there.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.circuit.measure import Measure
from mechinterp.circuit.replay import Branch
from mechinterp.engine.hooks import Intervention
from mechinterp.engine.teacher import checked_frames
from mechinterp.errors import UserError
from mechinterp.take import Take

Frames = Int[np.ndarray, "frame codebook"]
_COMPARED_S = 0.24  # of speech, on either side of the choice
_TIME_ERROR_S = 0.16  # in a recogniser's word times
_GREEDY_TEMPERATURE = 0.1  # nearly a hard choice, and still differentiable


def _log_probabilities(
    logits: Float[Tensor, "row token"], tokens: Any, temperature: float
) -> Float[Tensor, " row"]:
    chosen = torch.as_tensor(tokens, device=logits.device)[:, None]
    return (logits.gather(1, chosen)[:, 0] / temperature) - (logits / temperature).logsumexp(1)


def _openings(
    logits: Float[Tensor, "row token"], first: Float[Tensor, "cut token"], clip: Frames, temperature: float
) -> Float[Tensor, " cut"]:
    """The log-probability of a clip at each cut, from the cuts' own rows and their branches'."""
    rows = torch.cat([first[:, None], logits.unflatten(0, (len(first), len(clip) - 1))], 1)
    each = _log_probabilities(rows.flatten(0, 1), np.tile(clip[:, 0], len(first)), temperature)
    return each.view(len(first), -1).sum(1)


def _branches(cuts: Sequence[int], clip: Frames) -> list[Branch]:
    """A clip's last frame is predicted, and need not be read."""
    return [Branch(cut, clip[:-1]) for cut in cuts] if len(clip) > 1 else []


class ExitDecision(Measure):
    """Its value is the expected count. `cuts` are the frames at which each forced copy has ended.

    `usual` is the log-odds of leaving at each cut that the two clips' own rarity would give.
    """

    def __init__(
        self, model: Backbone, take: Take, cuts: list[int], leaving: Frames, usual: Tensor, temperature: float
    ) -> None:
        self.cuts, self._leaving, self._usual, self._temperature = cuts, leaving, usual, temperature
        frames = [cut + step for cut in cuts for step in range(len(leaving))]
        super().__init__(model, take, self._expected_count, frames, _branches(cuts, leaving))

    def _log_odds(self, logits: Float[Tensor, "row token"]) -> Float[Tensor, " copy"]:
        own, branched = logits.tensor_split([len(self.frames)])
        going_on = _log_probabilities(own, self.take.frames[self.frames, 0], self._temperature)
        leaving = _openings(branched, own[:: len(self._leaving)], self._leaving, self._temperature)
        return leaving - going_on.view(len(self.cuts), -1).sum(1) - self._usual

    def _expected_count(self, logits: Float[Tensor, "row token"]) -> Float[Tensor, ""]:
        return 1 + torch.nn.functional.logsigmoid(-self._log_odds(logits)).cumsum(0).exp().sum()

    def chances(self, edits: Sequence[Intervention] = ()) -> Float[Tensor, " copy"]:
        """Of leaving after each copy, if the model has come that far."""
        return Measure(self.model, self.take, self._log_odds, self.frames, self.branches)(edits).sigmoid()

    @property
    def period(self) -> float:
        """Frames in a copy."""
        return (self.cuts[-1] - self.cuts[0]) / (len(self.cuts) - 1)


def _checked_ends(name: str, ends: Sequence[int], take: Take, fewest: int) -> np.ndarray:
    array = np.asarray(ends)
    if array.ndim != 1 or len(array) < fewest or array.dtype.kind not in "iu":
        raise UserError(f"{name} must list, for at least {fewest} copies, the frame after each one's last.")
    if not all(a < b for a, b in pairwise([0, *array, len(take.frames) + 1])):
        raise UserError(
            f"{name} must rise, within the take's {len(take.frames)} frames, not {array.tolist()}."
        )
    return array


def _lengthened(ends: np.ndarray, copies: int, length: int) -> tuple[Int[np.ndarray, " frame"], np.ndarray]:
    """Frames that hold `copies` copies and one more, saying some over again if need be; and their ends."""
    again = [2 + n % (len(ends) - 3) for n in range(copies + 1 - len(ends))]
    spans = [range(ends[0]), *(range(ends[j - 1], ends[j]) for j in [*range(1, len(ends) - 1), *again, -1])]
    index = np.concatenate([*spans, range(ends[-1], length)]).astype(int)
    return index, np.cumsum([len(span) for span in spans])[:copies]


def exit_decision(
    model: Backbone,
    text: str,
    longer: Take,
    longer_ends: Sequence[int],
    exact: Take,
    exact_ends: Sequence[int],
    copies: int | None = None,
    temperature: float | None = None,
) -> ExitDecision:
    """A measure of how many copies the model would say of `text`.

    `longer` is a take of the same sentence with more copies, and `exact` one that leaves its run rightly.
    Their `ends` are the frames at which each copy has ended, roughly. `copies` are forced, by default all
    of `longer`'s but the last, and no count above that can be measured.
    """
    model = autoregressive(model)
    longer, exact = (replace(x, frames=checked_frames(model, x).cpu().numpy()) for x in (longer, exact))
    ends, last = (
        _checked_ends("longer_ends", longer_ends, longer, 4),
        _checked_ends("exact_ends", exact_ends, exact, 1)[-1],
    )
    if longer.text == exact.text:
        raise UserError("The longer take's text must have more copies than the exact take's.")
    heat = (model.sampling.temperature if temperature is None else temperature) or _GREEDY_TEMPERATURE
    rate, period = model.frame_rate or 0, int(np.median(np.diff(ends)))
    compared, slack = max(1, round(_COMPARED_S * rate)), min(round(_TIME_ERROR_S * rate), (period - 1) // 2)

    def likelihoods(take: Take) -> np.ndarray:
        return (
            Measure(model, take, partial(_log_probabilities, tokens=take.frames[:, 0], temperature=heat))()
            .cpu()
            .numpy()
        )

    # The run is left at the first frame that a text with more copies makes unlikely.
    own, near = likelihoods(exact), slice(max(last - slack, 0), last + period)
    if not len(surprise := (own - likelihoods(replace(exact, text=longer.text)))[near]):
        raise UserError("The exact take ends with its run. It must go on to a word after it.")
    start = near.start + int(np.argmax(surprise >= min(surprise.max(), surprise.max() / 2)))
    leaving = exact.frames[start : start + compared]

    index, rough = _lengthened(ends, copies or len(ends) - 1, len(longer.frames))
    index = index[: rough[-1] + start - last + slack + len(leaving)]
    forced, going_on = Take(longer.id, text, longer.frames[index], longer.seed), likelihoods(longer)[index]
    choices = (rough[:, None] + start - last + np.arange(-slack, slack + 1)).clip(
        0, len(index) - len(leaving)
    )

    def at_each_choice(clip: Frames) -> np.ndarray:
        def score(logits: Float[Tensor, "row token"]) -> Tensor:
            return _openings(logits[choices.size :], logits[: choices.size], clip, heat)

        cuts = choices.ravel().tolist()
        return Measure(model, forced, score, cuts, _branches(cuts, clip))().view(choices.shape).cpu().numpy()

    # Where leaving is likeliest, a copy has surely ended. Others end where what follows there fits too.
    leaves = at_each_choice(leaving)
    sure = choices.ravel()[leaves.argmax()]
    fits = np.logaddexp(leaves, at_each_choice(forced.frames[sure : sure + len(leaving)]))
    cuts = np.take_along_axis(choices, fits.argmax(1)[:, None], 1)[:, 0].tolist()
    usual = [
        own[start : start + len(leaving)].sum() - going_on[cut : cut + len(leaving)].sum() for cut in cuts
    ]
    return ExitDecision(model, forced, cuts, leaving, torch.tensor(usual, device=model.device), heat)
