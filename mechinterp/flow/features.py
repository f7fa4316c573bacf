"""What a flow model generates, and how that becomes sound."""

from functools import cached_property
from pathlib import Path
from typing import Protocol, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechinterp.backbones import stacked_mels
from mechinterp.backbones.spectra import vocos_mel
from mechinterp.errors import UserError
from mechinterp.flow.vocos import RELEASED, Vocos

_STACKED = stacked_mels.MELS * stacked_mels.MELS_PER_FRAME
_DECODER_WIDTH, _DECODER_STEPS, _DECODER_ROWS = 512, 4000, 256
_DECODER_NOISE = 0.4  # the most that is added in training, so that near misses still sound clean


class Features(Protocol):
    size: int
    sample_rate: int
    hop: int

    def encode(self, audio: Float[Tensor, " sample"]) -> Float[Tensor, "frame feature"]: ...

    def decode(self, features: Float[Tensor, "frame feature"]) -> Float[Tensor, " sample"]: ...


class Mel:
    """F5-TTS's features, voiced by Vocos. Training never loads the vocoder."""

    size, sample_rate, hop = 100, 24_000, 256

    def __init__(self, vocoder: str = RELEASED) -> None:
        self.source = vocoder

    @classmethod
    def beside(cls, source: str) -> Self:
        """With the vocoder in a checkpoint folder's `vocos/`, or else the released one."""
        own = Path(source) / "vocos"
        return cls(str(own) if own.is_dir() else RELEASED)

    @cached_property
    def vocoder(self) -> Vocos:
        return Vocos.load(self.source)

    def encode(self, audio: Float[Tensor, " sample"]) -> Float[Tensor, "frame feature"]:
        return vocos_mel(audio)

    def decode(self, features: Float[Tensor, "frame feature"]) -> Float[Tensor, " sample"]:
        return self.vocoder.to(features.device)(features)


class Compact(nn.Module):
    """32 principal components of stacked mel frames, with a small decoder, both fitted to the corpus."""

    size, sample_rate, hop = 32, stacked_mels.SAMPLE_RATE, stacked_mels.SAMPLES_PER_FRAME

    def __init__(self) -> None:
        super().__init__()
        self.components = nn.Linear(_STACKED, self.size)
        self.decoder = nn.Sequential(
            nn.Linear(self.size, _DECODER_WIDTH),
            nn.GELU(),
            nn.Linear(_DECODER_WIDTH, _DECODER_WIDTH),
            nn.GELU(),
            nn.Linear(_DECODER_WIDTH, _STACKED),
        )

    def stacked(self, audio: Float[Tensor, " sample"]) -> Float[Tensor, "frame stacked"]:
        return stacked_mels.features(nn.functional.pad(audio, (0, -len(audio) % self.hop)))

    @torch.no_grad()
    def encode(self, audio: Float[Tensor, " sample"]) -> Float[Tensor, "frame feature"]:
        return self.components(self.stacked(audio))

    @torch.no_grad()
    def decode(self, features: Float[Tensor, "frame feature"]) -> Float[Tensor, " sample"]:
        return stacked_mels.waveform(self.decoder(features.cpu()))

    def fit(self, frames: Float[Tensor, "frame stacked"]) -> None:
        if not len(frames) or not frames.isfinite().all():
            raise UserError("The clips are empty, or hold NaN or infinite samples.")
        centred = frames - frames.mean(0)
        variances, directions = torch.linalg.eigh(centred.T @ centred / len(frames))
        variances, directions = variances[-self.size :], directions[:, -self.size :]
        if variances[0] <= 1e-6 * variances[-1]:
            raise UserError(f"The clips hold too little speech to fit {self.size} compact features.")
        whitening = (directions / variances.sqrt()).T
        self.components.load_state_dict({"weight": whitening, "bias": -whitening @ frames.mean(0)})
        coded = centred @ whitening.T
        # A few passes are enough for a handful of clips.
        steps = min(_DECODER_STEPS, 2 * len(frames))
        optimiser = torch.optim.AdamW(self.decoder.parameters(), weight_decay=0, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, steps)
        for _ in range(steps):
            rows = torch.randint(len(frames), (_DECODER_ROWS,))
            noise = _DECODER_NOISE * torch.rand(_DECODER_ROWS, 1) * torch.randn(_DECODER_ROWS, self.size)
            loss = nn.functional.smooth_l1_loss(self.decoder(coded[rows] + noise), frames[rows], beta=0.05)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()


FEATURES: dict[str, type[Mel | Compact]] = {"mel": Mel, "compact": Compact}
