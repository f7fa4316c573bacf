"""Record again the renditions that are unclear in some company, keeping their lengths.

Their codes stay as they are, so the voice can be improved without training the models again.
"""

import numpy as np
from rich.progress import track

from mechinterp.backbones.piper_voice import PiperVoice
from mechinterp.demo_build.recordings import (
    CLEAR,
    COPIES,
    LIST_LENGTH,
    VOICE,
    Recordings,
    Rendition,
    clarity,
    rendition_of,
    stretched,
)
from mechinterp.judge.ctc import CtcRecogniser

_CONTEXTS = 4
_ROUNDS = 12
Place = tuple[str, int]  # a word, and which of its renditions


def _worst_clarity(
    judge: CtcRecogniser, said: dict[Place, Rendition], to_beat: dict[Place, float], rng: np.random.Generator
) -> dict[Place, float]:
    """Each rendition's lowest score in random lists and beside itself, if that beats `to_beat`."""
    worst = dict.fromkeys(said, 0.0)
    for _ in range(_CONTEXTS):
        places = list(worst)
        rng.shuffle(places)
        for start in range(0, len(places), LIST_LENGTH):
            group = places[start : start + LIST_LENGTH]
            scores = clarity(judge, [word for word, _ in group], [said[place] for place in group])
            worst |= {place: min(worst[place], score) for place, score in zip(group, scores, strict=True)}
        worst = {place: score for place, score in worst.items() if score > to_beat.get(place, -np.inf)}
    for place in worst.keys() & to_beat.keys():  # the first recordings have had this test
        worst[place] = min(worst[place], *clarity(judge, [place[0]] * COPIES, [said[place]] * COPIES))
    return {place: score for place, score in worst.items() if score > to_beat.get(place, -np.inf)}


def with_retakes(judge: CtcRecogniser, recordings: Recordings) -> Recordings:
    voice, rng = PiperVoice(VOICE, seed=1), np.random.default_rng(1)
    best = {(word, i): clip for word, each in recordings.items() for i, clip in enumerate(each)}
    scores = dict.fromkeys(best, -np.inf) | _worst_clarity(judge, best, {}, rng)
    for attempt in track(range(_ROUNDS), "Recording unclear words again"):
        unclear = {place: score for place, score in scores.items() if score < CLEAR}
        said = {}
        for word, i in unclear:
            lead = [str(rng.choice(list(recordings)))] * (attempt % 3 > 0)
            clip = voice.say_words([*lead, word], length_scale=rng.uniform(0.95, 1.4))[-1]
            said[word, i] = stretched(rendition_of(clip), len(best[word, i]))
        better = _worst_clarity(judge, said, unclear, rng)
        scores |= better
        best |= {place: said[place] for place in better}
    return {word: [best[word, i] for i in range(len(each))] for word, each in recordings.items()}
