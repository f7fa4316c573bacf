"""Training utterances whose pace and pauses vary."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from torch import Tensor

from mechinterp.backbones.demo.codec import SILENCE
from mechinterp.backbones.demo.lexicon import PAUSE_FRAMES, STOP, Lexicon
from mechinterp.demo_build.letters.voice import PACES
from mechinterp.demo_build.utterances import IGNORED, padded, random_text, uniform_words

_PACE_CHANGES, _PACE_ODDS = (-1, 0, 1), (0.15, 0.7, 0.15)  # of one word, from its utterance's pace
_HESITATION_SHARE = 0.15  # of words, which follow a pause that the text does not show
_HESITATION_FRAMES = 1, 8
_RECURRING_SHARE = 0.6  # of utterances
_PHRASES, _PHRASE_WORDS = (3, 8), (1, 6)


class Batch(NamedTuple):
    """Words are numbered in the lexicon's order, and one number more stands for no word."""

    ids: Int[Tensor, "item position"]
    labels: Int[Tensor, "item position"]  # only speech is scored
    previous_word: Int[Tensor, "item position"]
    current_word: Int[Tensor, "item position"]
    next_word: Int[Tensor, "item position"]  # in speech alone, since text cannot see ahead


def recurring_words(choices: int, length: int, rng: np.random.Generator) -> Int[np.ndarray, " word"]:
    """A few random phrases in random order, none twice in a row.

    Among uniform words, the last two spoken all but always give the place in the text. Ordinary text
    comes back to its words and phrases, and a reader has to keep its place through them.
    """
    sizes = rng.integers(*_PHRASE_WORDS, rng.integers(*_PHRASES, endpoint=True), endpoint=True)
    phrases = np.split(rng.choice(choices, sizes.sum(), replace=False), np.cumsum(sizes)[:-1])
    order = np.cumsum(rng.integers(1, len(phrases), length)) % len(phrases)
    return np.concatenate([phrases[i] for i in order])[:length]


def spoken(lexicon: Lexicon, text: list[str], pace: int, rng: np.random.Generator) -> list[list[int]]:
    """The codes of each word and punctuation mark. `pace` is an index into `PACES`."""
    paces = np.clip(pace + rng.choice(_PACE_CHANGES, len(text), p=_PACE_ODDS), 0, len(PACES) - 1)
    sounds = []
    for token, own_pace, following in zip(text, paces, [*text[1:], None], strict=True):
        if token in PAUSE_FRAMES:
            # From half to one and a half times as long as in `demo`, whose frames are twice as long.
            codes = [SILENCE] * rng.integers(PAUSE_FRAMES[token], 3 * PAUSE_FRAMES[token] + 1)
        else:
            codes = lexicon.renditions[token][own_pace]
            if following in lexicon.renditions and rng.random() < _HESITATION_SHARE:
                codes = codes + [SILENCE] * rng.integers(*_HESITATION_FRAMES, endpoint=True)
        sounds.append(codes)
    return sounds


def paced_batch(lexicon: Lexicon, length: int, rows: int, rng: np.random.Generator) -> Batch:
    words = list(lexicon.renditions)
    numbers = {word: number for number, word in enumerate(words)}
    pace = int(rng.integers(len(PACES)))  # one for the batch, so that little of it is padding
    ids, labels, previous, current, following = [], [], [], [], []
    for _ in range(rows):
        text = random_text(
            words, length, 0.0, rng, recurring_words if rng.random() < _RECURRING_SHARE else uniform_words
        )
        prompt, sounds = lexicon.prompt_ids(text), spoken(lexicon, text, pace, rng)
        speech = [code for sound in sounds for code in sound] + [STOP]
        ids.append(prompt + speech)
        labels.append([IGNORED] * len(prompt) + speech)

        said = np.array([len(words), *(numbers[token] for token in text if token in numbers), len(words)])
        places = np.cumsum([token in numbers for token in text])  # a mark belongs to the word before it
        in_text = np.r_[0, np.repeat(places, [len(lexicon.ids[token]) for token in text])]
        in_speech = np.r_[0, np.repeat(places, [len(sound) for sound in sounds])]
        place = np.r_[in_text, in_speech]
        previous.append([*said[place - 1], IGNORED])
        current.append([*said[place], IGNORED])
        following.append([*[IGNORED] * len(in_text), *said[in_speech + 1], IGNORED])
    return Batch(padded(ids, STOP), *(padded(x, IGNORED) for x in (labels, previous, current, following)))
