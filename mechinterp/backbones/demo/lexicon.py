"""The demo model's closed vocabulary: text to token ids, and speech codes back to words."""

import json
import re
from functools import cached_property
from pathlib import Path

from mechinterp.backbones.demo.codec import CODES
from mechinterp.backbones.demo.design import Design
from mechinterp.backbones.demo.reading import WordReader
from mechinterp.errors import UserError

# Token ids: the speech codes, then these three, then the pauses and the words or their pieces.
STOP, TEXT_START, SPEECH_START = CODES, CODES + 1, CODES + 2
PAUSE_FRAMES = {",": 2, ".": 4}
MAX_WORDS = 144  # the longest text in training
_TOKEN = re.compile(r"[\w']+|\S")


def split_text(text: str) -> list[tuple[str, tuple[int, int]]]:
    """Lower-case words and punctuation marks, each with its span of characters."""
    return [(match[0].lower(), match.span()) for match in _TOKEN.finditer(text.replace("\u2019", "'"))]


class Lexicon:
    def __init__(self, renditions: dict[str, list[list[int]]], letters_per_token: int | None = None) -> None:
        self.renditions = renditions  # for each word, the code sequences that it was trained on
        self.letters_per_token = letters_per_token
        pieces: dict[tuple[bool, str], int] = {}  # one that starts a word has an id of its own
        self.ids = {
            word: [
                pieces.setdefault((start == 0, word[start:end]), SPEECH_START + 1 + len(pieces))
                for start, end in self.cuts(word)
            ]
            for word in [*PAUSE_FRAMES, *renditions]
        }
        self.vocab_size = SPEECH_START + 1 + len(pieces)

    @classmethod
    def read(cls, folder: Path) -> "Lexicon":
        return cls(json.loads((folder / "lexicon.json").read_bytes()), Design.read(folder).letters_per_token)

    def write(self, folder: Path) -> None:
        (folder / "lexicon.json").write_text(json.dumps(self.renditions, separators=(",", ":")))

    def cuts(self, word: str) -> list[tuple[int, int]]:
        """The span of each of a word's tokens, within the word."""
        size = self.letters_per_token or len(word)
        return [(start, min(start + size, len(word))) for start in range(0, len(word), size)]

    def prompt_ids(self, tokens: list[str]) -> list[int]:
        if outside := [token for token in dict.fromkeys(tokens) if token not in self.ids]:
            raise UserError(
                f"The demo model cannot say {', '.join(map(repr, outside[:5]))}: it knows only the "
                f"{len(self.renditions)} words of the built-in stimuli, commas and full stops."
            )
        return [TEXT_START, *(piece for token in tokens for piece in self.ids[token]), SPEECH_START]

    @cached_property
    def reader(self) -> WordReader:
        return WordReader(self.renditions)
