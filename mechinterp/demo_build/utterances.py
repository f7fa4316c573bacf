"""Training text: words drawn at random, so no stimulus or carrier is ever seen."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechinterp.backbones.demo.codec import SILENCE
from mechinterp.backbones.demo.lexicon import PAUSE_FRAMES, STOP, Lexicon

IGNORED = -100
_STUTTER_SHARE = 0.02  # of words, doubled or tripled as ordinary speech sometimes has them
# Which words an utterance has, given the size of the vocabulary and the utterance's length.
Draw = Callable[[int, int, np.random.Generator], Int[np.ndarray, " word"]]


def uniform_words(choices: int, length: int, rng: np.random.Generator) -> Int[np.ndarray, " word"]:
    return rng.integers(choices, size=length)


def random_text(
    words: list[str], length: int, long_run_share: float, rng: np.random.Generator, draw: Draw = uniform_words
) -> list[str]:
    copies = np.where(rng.random(length) < _STUTTER_SHARE, rng.integers(2, 4, length), 1)
    picks = np.repeat(draw(len(words), length, rng), copies)[:length]
    if length >= 4 and rng.random() < long_run_share:
        run = rng.integers(4, length + 1)
        start = rng.integers(length - run + 1)
        picks[start : start + run] = picks[start]
    pause_share = rng.choice([0, 0, 0, 0.1, 0.3])
    text = []
    for pick in picks[:-1]:
        text.append(words[pick])
        if rng.random() < pause_share:
            text.append(",."[rng.integers(2)])
    return [*text, words[picks[-1]], *(["."] if rng.random() < 0.8 else [])]


def spoken(lexicon: Lexicon, text: list[str], rng: np.random.Generator) -> list[int]:
    codes = []
    for token in text:
        if token in PAUSE_FRAMES:
            codes += [SILENCE] * PAUSE_FRAMES[token]
        else:
            renditions = lexicon.renditions[token]
            codes += renditions[rng.integers(len(renditions))]
    return codes


def padded(rows: list[list[int]], filler: int) -> Int[Tensor, "item position"]:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, filler)


def training_batch(
    lexicon: Lexicon, length: int, rows: int, long_run_share: float, rng: np.random.Generator
) -> tuple[Int[Tensor, "item position"], Int[Tensor, "item position"]]:
    """Token ids and labels for `rows` utterances of `length` words. Only speech is scored."""
    words = list(lexicon.renditions)
    ids, labels = [], []
    for _ in range(rows):
        text = random_text(words, length, long_run_share, rng)
        prompt, speech = lexicon.prompt_ids(text), [*spoken(lexicon, text, rng), STOP]
        ids.append(prompt + speech)
        labels.append([IGNORED] * len(prompt) + speech)
    return padded(ids, STOP), padded(labels, IGNORED)
