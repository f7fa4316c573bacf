"""The treadmill: the model is shown two copies, and is sent back to the first until all are said."""

from collections.abc import Sequence
from statistics import median, mode

import numpy as np
import torch
from jaxtyping import Float

from mechinterp.backbones.protocol import Backbone, Model, Prompt, autoregressive
from mechinterp.engine.contexts import require_rewindable, require_watchable
from mechinterp.engine.control import Choice, Controller, Frame, GiveUpError, Rewind
from mechinterp.errors import UserError
from mechinterp.repair import Part, Repair
from mechinterp.repair.calibration import Calibration, calibration_of
from mechinterp.repair.pointer import Pointer, WordShares
from mechinterp.repair.repeats import SHOWN_COPIES, Reading, Run, reading_of, runs_in
from mechinterp.repair.words import Word, words_in

_CONFIRMATION = 0.25  # of a word: how far into the second copy the model goes. It must read that again
# When the pointer counts as lost. A lap is one copy's frames, from its first word to the next copy's.
_LEAST_CALIBRATED = 0.1  # the heads' weight on the word being said; even attention would give about 0.07
_LEAST_ATTENTION = 0.25  # in a lap, as a share of that
_FASTEST_PACE = 0.25  # a lap's frames for each word, as a share of the calibrated
_LAPS = 0.5, 2.5  # the shortest and the longest, as shares of the run's median
_LAST_COPY = 1.6  # the longest, where no mark after it asks for a pause. One copy too many would give 2
_PATIENCE = 6  # words' worth of frames that it may stay on one, and one more for each of its characters


def shortened(reading: Reading) -> Reading:
    """With each run's first copy and its last, and its commonest gap between. `runs` keep their counts."""
    whole, texts, words, runs = reading.words, [], list[Word](), []
    place = at = lost = 0  # the next word and character to keep, and the characters left out before them

    def keep(until: int) -> None:
        words.extend(x._replace(start=x.start - lost, end=x.end - lost) for x in whole[place:until])

    for run in reading.runs:
        starts = [run.start_of(copy) for copy in range(1, run.copies)]
        gap = mode(reading.text[whole[x - 1].end : whole[x].start] for x in starts)
        runs.append(run._replace(first=len(words) + run.first - place))
        keep(starts[0])
        texts += [reading.text[at : (end := whole[starts[0] - 1].end)], gap]
        place, at = starts[-1], whole[starts[-1]].start
        lost += at - end - len(gap)
    keep(len(whole))
    return Reading("".join([*texts, reading.text[at:]]), words, runs)


class Treadmill(Controller):
    """Once the model is a little way into the second copy it forgets the first, and one fewer is owed."""

    def __init__(self, shown: Reading, calibration: Calibration) -> None:
        self._shown, self._calibration, self.heads = shown, calibration, calibration.heads

    def start(self, text: str, prompt: Prompt) -> None:
        self._pointer = Pointer(
            WordShares(self._shown.words, prompt.text_spans, self._calibration.look_ahead)
        )
        self._laps = [list[int]() for _ in self._shown.runs]
        self._paid = 0  # the runs that are owed no more copies
        self._furthest = self._waited = -1  # since the last rewind; the frames since it got there

    def attend(self, frame: int, attention: Float[np.ndarray, "head text"]) -> None:
        self._pointer.follow(frame, attention)

    def choose(self, made: Sequence[Frame], drawn: Frame | None) -> Choice:
        if drawn is None:
            self._require_all_said()
            return None
        pointer = self._pointer
        self._require_progress(word := pointer.words[-1])
        if self._paid == len(self._laps) or word < (run := self._shown.runs[self._paid]).start_of(1):
            return drawn
        lap = range(pointer.arrival(run.first), pointer.arrival(run.start_of(1)))
        if len(pointer.words) - lap.stop < _CONFIRMATION * len(lap) / run.period:
            return drawn
        self._require_said(run, lap)
        self._laps[self._paid].append(len(lap))
        self._paid += len(self._laps[self._paid]) == run.copies - SHOWN_COPIES
        self._furthest = -1
        return Rewind(drawn, lap)

    def _require_progress(self, word: int) -> None:
        self._waited = 0 if word > self._furthest else self._waited + 1
        self._furthest = max(word, self._furthest)
        letters = len(self._shown.words[max(self._furthest, 0)].key)
        if self._waited > (_PATIENCE + letters) * self._calibration.frames_a_word:
            raise GiveUpError("the pointer stopped moving")

    def _require_said(self, run: Run, lap: range) -> None:
        pointer, usual = self._pointer, self._calibration
        hurried = len(lap) < _FASTEST_PACE * run.period * usual.frames_a_word
        if hurried or pointer.words[-1] >= run.start_of(2):
            raise GiveUpError("the pointer skipped a copy")
        if sum(pointer.attention[lap.start : lap.stop]) < _LEAST_ATTENTION * usual.attention * len(lap):
            raise GiveUpError("the heads stopped following the text")

    def _require_all_said(self) -> None:
        if self._paid < len(self._laps):
            raise GiveUpError("the model stopped with copies still owed")
        for run, laps in zip(self._shown.runs, self._laps, strict=True):
            first, last = np.diff([self._pointer.arrival(run.start_of(x)) for x in range(3)]).tolist()
            usual = median([*laps, first])
            shortest, longest = (share * usual for share in _LAPS)
            if min(laps) < shortest or max(*laps, first, last) > longest:
                raise GiveUpError("the copies differed too much in length")
            if last > max(_LAST_COPY * usual, *laps) and self._runs_on(run):
                raise GiveUpError("the model left the run late")
            # The pointer may reach the last copy late. That leaves the sum as it was, to half a word.
            if min(first, last) < shortest and first + last < usual * (2 - 0.5 / run.period):
                raise GiveUpError("the model left the run early")

    def _runs_on(self, run: Run) -> bool:
        """Whether a word follows the run, with no mark between."""
        text, words, _ = self._shown
        after = run.start_of(SHOWN_COPIES)
        return after < len(words) and not text[words[after - 1].end : words[after].start].strip()


class _Proofreading(Treadmill):
    """For a model that writes text, whose copies can simply be counted."""

    def __init__(self, shown: Reading, calibration: Calibration, model: Backbone) -> None:
        super().__init__(shown, calibration)
        self._model = model

    def start(self, text: str, prompt: Prompt) -> None:
        super().start(text, prompt)
        self._prompt = prompt

    def choose(self, made: Sequence[Frame], drawn: Frame | None) -> Choice:
        if (choice := super().choose(made, drawn)) is None:
            written = words_in(str(self._model.decode(torch.tensor(made), self._prompt)))
            if _counted(written, runs_in(written)) != _counted(self._shown.words, self._shown.runs):
                raise GiveUpError("the copies that it wrote were not those of the text")
        return choice


def _counted(words: Sequence[Word], runs: Sequence[Run]) -> list[tuple[list[str], int]]:
    return [([word.key for word in words[run.first : run.start_of(1)]], run.copies) for run in runs]


def _check(model: Model) -> None:
    try:
        if not isinstance(model, Backbone):
            raise UserError(f"{model.name} makes a whole utterance at once.")
        require_watchable(model)
        require_rewindable(model)
    except UserError as error:
        raise UserError(f"{error} The treadmill cannot work on it. Use the repair split.") from None


def _parts(model: Model, text: str) -> list[Part]:
    if not (reading := reading_of(text, aloud=model.frame_rate is not None)).runs:
        return []
    shown = shortened(reading)
    if runs_in(shown.words):
        raise GiveUpError("the text has runs within a run")
    if (calibration := calibration_of(backbone := autoregressive(model))).attention < _LEAST_CALIBRATED:
        raise GiveUpError("no heads of the model follow the text")
    controller = (
        Treadmill(shown, calibration) if model.frame_rate else _Proofreading(shown, calibration, backbone)
    )
    return [Part(shown.text, controller)]


TREADMILL = Repair("treadmill", _parts, _check, fallback="split")
