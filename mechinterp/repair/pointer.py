"""Which word a model is saying, from its attention to the text."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mechinterp.repair.words import Word

_FLOOR = 0.05  # added to a word's attention, so that a frame on which the heads rest rules nothing out
_COSTS = np.array([[0.0], [1.0], [4.0]])  # in nats: to stay, to move one word on, and two


class WordShares:
    """Sums attention on tokens into attention on words.

    A token that spans several is shared among them. A mark or a space belongs to the word before it.
    For heads that `look_ahead` to the next word, so does each word.
    """

    def __init__(
        self, words: Sequence[Word], spans: Sequence[tuple[int, int]], look_ahead: bool = False
    ) -> None:
        starts, ends = np.array([(x.start, x.end) for x in words], int).reshape(-1, 2).T
        token_starts, token_ends = np.array(spans, int).reshape(-1, 2).T
        first, last = ends.searchsorted(token_starts, "right"), starts.searchsorted(token_ends)
        if look_ahead:
            first, last = np.maximum(first - 1, 0), last - (first < last)
        first = np.minimum(first, np.maximum(last - 1, 0))
        pairs = [(token, word) for token in range(len(spans)) for word in range(first[token], last[token])]
        self._tokens, self._words = np.array(pairs, int).reshape(-1, 2).T.copy()
        self._shares, self.count = 1 / (last - first)[self._tokens], len(words)

    def of(self, attention: Float[np.ndarray, " text"]) -> Float[np.ndarray, " word"]:
        return np.bincount(self._words, attention[self._tokens] * self._shares, self.count)

    def matrix(self, tokens: int) -> Float[np.ndarray, "text word"]:
        return np.stack([self.of(row) for row in np.eye(tokens)])


class Pointer:
    """An online Viterbi search over the words, which may only stay or move on. Word -1 is "not started"."""

    def __init__(self, shares: WordShares) -> None:
        self._shares = shares
        states = np.arange(shares.count + 1)
        self._origins = (states - np.arange(len(_COSTS))[:, None]).clip(0)
        self._scores = [np.where(states, -np.inf, 0)]  # before each frame
        # For each frame, the best word as it seemed then. A path traced back later would be ambiguous
        # wherever the heads rest on the first token.
        self.words: list[int] = []
        self.attention: list[float] = []  # on that word

    def follow(self, frame: int, attention: Float[np.ndarray, "head text"]) -> None:
        del self._scores[frame + 1 :], self.words[frame:], self.attention[frame:]
        before, on_words = self._scores[-1], self._shares.of(np.add.reduce(attention))
        scores = np.maximum.reduce(before[self._origins] - _COSTS)
        scores[1:] += np.log1p(on_words / (_FLOOR * len(attention)))
        self._scores.append(scores)
        self.words.append(word := int(scores.argmax()) - 1)
        self.attention.append(on_words[word] / len(attention) if word >= 0 else 0)

    def arrival(self, word: int) -> int:
        """The frame since which it has been at or past this word; the next frame, if it is not there yet."""
        frame = len(self.words)
        while frame and self.words[frame - 1] >= word:
            frame -= 1
        return frame
