"""The exit decision: how many copies the model would say, from one pass and with no sampling.

The model is made to read more copies than its text has. At each copy's end, the likelihood of going on is
compared with that of leaving the run, which gives the chance of leaving there.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, pairwise, starmap
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.circuit.measure import Measure
from mechinterp.circuit.replay import Branch
from mechinterp.engine.hooks import Intervention
from mechinterp.engine.teacher import checked_frames
from mechinterp.errors import UserError
from mechinterp.sampling import Sampling
from mechinterp.take import Take

Frames = Int[np.ndarray, "frame codebook"]
_COMPARED_S = 0.24  # of speech, on either side of the choice
_TIME_ERROR_S = 0.16  # in a recogniser's word times
FEWEST_COPIES = 4
_SLURRED_NATS, _TOO_SHORT = 8, 0.4  # from the median copy's fit, and as a share of its length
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


def _likelihoods(model: Backbone, take: Take, temperature: float) -> Float[np.ndarray, " frame"]:
    score = partial(_log_probabilities, tokens=take.frames[:, 0], temperature=temperature)
    return Measure(model, take, score)().cpu().numpy()


def _true_cuts(
    model: Backbone,
    longer: Take,
    fewer: str,
    choices: Int[np.ndarray, "copy choice"],
    heard: Bool[np.ndarray, " copy"],
    leaving: Frames,
    temperature: float,
) -> Int[np.ndarray, " copy"]:
    """A copy surely ends where a text with `fewer` would best leave, and others where the same fits."""

    def at_each_choice(text: str, clip: Frames) -> Float[np.ndarray, "copy choice"]:
        def score(logits: Float[Tensor, "row token"]) -> Tensor:
            return _openings(logits[len(choices) :], logits[: len(choices)], clip, temperature)

        # A pass for each choice, since the logits of all at once can take gigabytes.
        take = Take(longer.id, text, longer.frames[: choices.max() + 1])
        each = (Measure(model, take, score, cuts, _branches(cuts, clip))() for cuts in choices.T.tolist())
        return torch.stack([*each], 1).cpu().numpy()

    sure = choices.ravel()[at_each_choice(fewer, leaving).argmax()]
    fits = at_each_choice(longer.text, longer.frames[sure : sure + len(leaving)])
    best, fit = np.take_along_axis(choices, fits.argmax(1)[:, None], 1)[:, 0], fits.max(1)
    fitting = fit > np.median(fit[heard]) - _SLURRED_NATS
    best, fitting = best[heard | fitting], fitting[heard | fitting]  # the rest were pauses
    # A take that has lost its place slurs its last copies, so it is used only up to there.
    sound = np.cumprod(fitting & np.append(True, np.diff(best) > _TOO_SHORT * np.median(np.diff(best)))).sum()
    if sound < FEWEST_COPIES - 1:
        raise UserError(
            f"The longer take's copies do not end near the frames given, from copy {sound + 1} on."
        )
    return best[:sound]


def _with_missed(ends: Int[np.ndarray, " copy"], period: int) -> Int[np.ndarray, " copy"]:
    """With more in each gap that has room for them, since a judge may miss a copy."""
    steps = (np.linspace(a, b, max(round((b - a) / period), 1) + 1)[1:] for a, b in pairwise(ends))
    return np.concatenate([ends[:1], *steps]).round().astype(int)


def _lengthened(cuts: Int[np.ndarray, " copy"], copies: int) -> tuple[Int[np.ndarray, " frame"], list[int]]:
    """Frames that hold `copies` copies and one more, with some said over again if need be; and their cuts."""
    spans = [range(cuts[0]), *islice(cycle(starmap(range, pairwise(cuts))), copies)]
    return np.concatenate(spans).astype(int), np.cumsum([len(span) for span in spans])[:-1].tolist()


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
    Their `ends` are roughly where each copy has ended, from the first on. `copies` are forced, by default as
    many as `longer` has, and no count above that can be measured.
    """
    model = autoregressive(model)
    longer, exact = (replace(x, frames=checked_frames(model, x).cpu().numpy()) for x in (longer, exact))
    ends = _checked_ends("longer_ends", longer_ends, longer, FEWEST_COPIES)
    last = _checked_ends("exact_ends", exact_ends, exact, 1)[-1]
    copies = len(ends) if copies is None else copies
    if len(longer.text) <= len(exact.text):
        raise UserError("The longer take's text must have more copies than the exact take's.")
    if not isinstance(copies, Integral) or copies < 2:
        raise UserError(f"copies must be a whole number from 2 up, not {copies!r}.")
    sampling = model.sampling if temperature is None else Sampling().updated(temperature=temperature)
    heat = sampling.temperature or _GREEDY_TEMPERATURE
    rate, period = model.frame_rate or 0, int(np.median(np.diff(ends)))
    slack = min(round(_TIME_ERROR_S * rate), (period - 1) // 2)

    # The run is left at the first frame that a text with more copies makes unlikely.
    own, near = _likelihoods(model, exact, heat), slice(max(last - slack, 0), last + period)
    if not len(surprise := (own - _likelihoods(model, replace(exact, text=longer.text), heat))[near]):
        raise UserError("The exact take ends with its run. It must go on to a word after it.")
    start = near.start + int(np.argmax(surprise >= min(surprise.max(), surprise.max() / 2)))
    leaving = exact.frames[start : start + min(period, max(1, round(_COMPARED_S * rate)))]

    rough = _with_missed(ends, period)[:-1][: copies + 1]
    choices = rough[:, None] + start - last + np.arange(-slack, slack + 1)
    choices = choices.clip(1, len(longer.frames) - len(leaving))
    index, cuts = _lengthened(
        _true_cuts(model, longer, exact.text, choices, np.isin(rough, ends), leaving, heat), copies
    )
    index = np.append(index, index[-1] + 1 + np.arange(cuts[-1] + len(leaving) - len(index)))
    going_on, rarity = _likelihoods(model, longer, heat)[index], own[start : start + len(leaving)].sum()
    usual = torch.tensor([rarity - going_on[cut : cut + len(leaving)].sum() for cut in cuts])
    forced = Take(longer.id, text, longer.frames[index], longer.seed)
    decision = ExitDecision(model, forced, cuts, leaving, usual.to(model.device), heat)
    if (1 - decision.chances()).prod() > 0.5:  # every edit would then seem to do nothing
        raise UserError(f"The model would not have left the run after {copies} copies. Give more as copies=.")
    return decision
