"""`doctor`: does this checkpoint work here, as the engine assumes?"""

from typing import Any

import pandas as pd

from mechinterp.api import speak
from mechinterp.backbones.protocol import Backbone, Model
from mechinterp.backbones.registry import load
from mechinterp.engine.conformance import Check, conformance
from mechinterp.errors import UserError
from mechinterp.judge.normalise import word_error_rate, words_of
from mechinterp.stimuli import Item

SENTENCE = "The dog ran across the field and then left the room."
_SHORTER = "The bell rang twice."
_SEEDS, _MAX_FRAMES_S, _TEXT_FRAMES, _MAX_ERROR = (0, 1, 2), 12, 40, 0.3


def _intelligible(model: Model, sentence: str, judge: str | None) -> Check:
    from mechinterp.judge.hearing import hear
    from mechinterp.judge.loading import load_judge

    listener = load_judge(judge or model.default_judge, model.device) if model.frame_rate else None
    item = Item("sentence", "sentence_rep", "", sentence, 1, words_of(sentence)[0], 1, (), "custom")
    budget = round(_MAX_FRAMES_S * model.frame_rate) if model.frame_rate else _TEXT_FRAMES
    transcripts = [
        hear(listener, output, model.sample_rate, item).transcript if listener else output
        for output in speak(model, sentence, _SEEDS, max_frames=budget)
    ]
    # The middle take, so that one unlucky draw decides nothing.
    error, transcript = sorted((word_error_rate(heard, sentence), heard) for heard in transcripts)[
        len(_SEEDS) // 2
    ]
    return Check(
        "a plain sentence is intelligible",
        error <= _MAX_ERROR,
        f"{error:.0%} word errors in {transcript[:120]!r}",
    )


def doctor(
    model: str | Model, judge: str | None = None, sentence: str = SENTENCE, **loading: Any
) -> pd.DataFrame:
    """A row for each check, with `passed` empty where one does not apply. Keywords go to `load`."""
    if not words_of(sentence):
        raise UserError(f"The sentence {sentence!r} has no words.")
    reader = (load(model, **loading) if isinstance(model, str) else model).reader()
    texts = [
        sentence,
        _SHORTER if sentence == SENTENCE else sentence[: len(sentence) // 2 + 1].rsplit(maxsplit=1)[0],
    ]
    checks = list(conformance(reader, texts)) if isinstance(reader, Backbone) else []
    if all(check.passed is not False for check in checks):
        checks.append(_intelligible(reader, sentence, judge))
    return pd.DataFrame(checks).astype({"passed": "boolean"})
