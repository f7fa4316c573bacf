"""The reference clip that a cloning model imitates."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.arrays import resampled
from mechinterp.errors import UserError
from mechinterp.store.audio import clip_seconds, read_clip

DEFAULT = "default"
# Spoken by the Piper voice en_US-ljspeech-medium. It holds no word that a built-in item counts.
DEFAULT_CLIP = Path(__file__).parent / "default_voice.flac"
DEFAULT_TEXT = "My brother keeps a wooden canoe behind his garage, and paddles it every autumn."
SHORTEST_S, LONGEST_S = 1.0, 30.0
_SILENT_RMS = 1e-4


@dataclass(frozen=True, eq=False)
class Voice:
    audio: Float[np.ndarray, " sample"]
    rate: int
    text: str

    @classmethod
    def read(cls, clip: str | Path, text: str | None) -> Self:
        if clip == DEFAULT:
            if text:
                raise UserError("voice_text is the transcript of your own clip. Give that clip as voice.")
            clip, text = DEFAULT_CLIP, DEFAULT_TEXT
        if not (path := Path(clip).expanduser()).is_file():
            raise UserError(f"There is no reference clip {path}.")
        if not text or not text.strip():
            raise UserError(f"Give what is said in {path} as voice_text.")
        if not SHORTEST_S <= (seconds := clip_seconds(path)) <= LONGEST_S:
            raise UserError(
                f"{path} lasts {seconds:.1f} s. A reference clip must last {SHORTEST_S:.0f} to "
                f"{LONGEST_S:.0f} s."
            )
        audio, rate = read_clip(path)
        if audio.std() < _SILENT_RMS:
            raise UserError(f"The reference clip {path} is silent.")
        return cls(audio, rate, " ".join(text.split()))

    def at(self, rate: int) -> Float[Tensor, " sample"]:
        return torch.from_numpy(resampled(self.audio, self.rate, rate))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.audio.tobytes() + f"{self.rate} {self.text}".encode()).hexdigest()[:12]
