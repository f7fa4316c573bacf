"""The demo model's closed vocabulary: text to token ids, and speech codes back to words."""

import json
import re
from functools import cached_property
from pathlib import Path

from mechinterp.backbones.demo.codec import CODES
from mechinterp.backbones.demo.reading import WordReader
from mechinterp.errors import UserError

# Token ids: the speech codes, then these three, then the pauses and words.
STOP, TEXT_START, SPEECH_START = CODES, CODES + 1, CODES + 2
PAUSE_FRAMES = {",": 2, ".": 4}
MAX_WORDS = 144  # the longest text in training
_TOKEN = re.compile(r"[\w']+|\S")


def split_text(text: str) -> list[tuple[str, tuple[int, int]]]:
    """Lower-case words and punctuation marks, each with its span of characters."""
    return [(match[0].lower(), match.span()) for match in _TOKEN.finditer(text.replace("\u2019", "'"))]


class Lexicon:
    def __init__(self, renditions: dict[str, list[list[int]]]) -> None:
        self.renditions = renditions  # for each word, the code sequences that it was trained on
        self.ids = {w: SPEECH_START + 1 + i for i, w in enumerate([*PAUSE_FRAMES, *renditions])}
        self.vocab_size = SPEECH_START + 1 + len(self.ids)

    @classmethod
    def read(cls, folder: Path) -> "Lexicon":
        return cls(json.loads((folder / "lexicon.json").read_bytes()))

    def write(self, folder: Path) -> None:
        (folder / "lexicon.json").write_text(json.dumps(self.renditions, separators=(",", ":")))

    def prompt_ids(self, tokens: list[str]) -> list[int]:
        if outside := [token for token in dict.fromkeys(tokens) if token not in self.ids]:
            raise UserError(
                f"The demo model cannot say {', '.join(map(repr, outside[:5]))}: it knows only the "
                f"{len(self.renditions)} words of the built-in stimuli, commas and full stops."
            )
        return [TEXT_START, *(self.ids[token] for token in tokens), SPEECH_START]

    @cached_property
    def reader(self) -> WordReader:
        return WordReader(self.renditions)
