"""The demo model's codec: codes to mel frames by a small network, then to sound by Griffin-Lim."""

from functools import cache

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

SAMPLE_RATE = 16_000
N_FFT = 512
HOP = 160
MELS = 80
MELS_PER_FRAME = 8
SAMPLES_PER_FRAME = HOP * MELS_PER_FRAME
CODES = 1024
SILENCE = 0  # the code of a silent frame
_COMPRESSION = 0.3
_ITERATIONS = 24
_MOMENTUM = 0.99  # "fast Griffin-Lim" (Perraudin, Balazs and Søndergaard, 2013)


@cache
def _filters() -> tuple[Float[Tensor, "mel bin"], Float[Tensor, "bin mel"]]:
    bank = mel_filter_bank(N_FFT // 2 + 1, MELS, 0, 8000, SAMPLE_RATE, mel_scale="slaney")
    forward = torch.from_numpy(bank.T).float()
    return forward, torch.linalg.pinv(forward, rtol=1e-2)


def _stft(audio: Float[Tensor, " sample"]) -> Tensor:
    window = torch.hann_window(N_FFT, device=audio.device)
    return torch.stft(audio, N_FFT, HOP, window=window, pad_mode="constant", return_complex=True)


def features(audio: Float[Tensor, " sample"]) -> Float[Tensor, "frame feature"]:
    """Compressed mel magnitudes, eight to a frame. The audio holds a whole number of frames."""
    mels = (_filters()[0] @ _stft(audio).abs()[:, :-1]) ** _COMPRESSION
    return rearrange(mels, "mel (frame sub) -> frame (sub mel)", sub=MELS_PER_FRAME)


def waveform(frames: Float[Tensor, "frame feature"]) -> Float[Tensor, " sample"]:
    mels = rearrange(frames.clamp(min=0), "frame (sub mel) -> mel (frame sub)", mel=MELS)
    mels = nn.functional.pad(mels, (0, 1)) ** (1 / _COMPRESSION)
    magnitude = (_filters()[1].to(mels.device) @ mels).clamp(min=0)
    window = torch.hann_window(N_FFT, device=mels.device)
    # A fixed starting phase makes the audio a function of the codes alone.
    phase = torch.rand(magnitude.T.shape, generator=torch.Generator().manual_seed(0)).T
    spectrum = torch.polar(magnitude, 2 * torch.pi * phase.to(mels.device))
    previous = torch.zeros_like(spectrum)
    for _ in range(_ITERATIONS):
        rebuilt = _stft(torch.istft(spectrum, N_FFT, HOP, window=window))
        spectrum = magnitude * torch.sgn(rebuilt - _MOMENTUM / (1 + _MOMENTUM) * previous)
        previous = rebuilt
    return torch.istft(spectrum, N_FFT, HOP, window=window)


class Decoder(nn.Module):
    """Each code's centroid, corrected by convolutions over its neighbours."""

    def __init__(self, width: int = 256, depth: int = 3) -> None:
        super().__init__()
        self.centroids = nn.Embedding(CODES, MELS * MELS_PER_FRAME)
        self.embedding = nn.Embedding(CODES, width)
        self.blocks = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(depth))
        self.correction = nn.Linear(width, MELS * MELS_PER_FRAME)

    def forward(self, codes: Int[Tensor, "item frame"]) -> Float[Tensor, "item frame feature"]:
        hidden = self.embedding(codes).mT
        for block in self.blocks:
            hidden = hidden + nn.functional.gelu(block(hidden))
        return self.centroids(codes) + self.correction(hidden.mT)
