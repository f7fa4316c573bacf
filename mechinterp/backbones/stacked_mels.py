"""Stacked mel frames, 12.5 a second, and back to sound by Griffin-Lim. The small models speak in them."""

from functools import cache

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

SAMPLE_RATE = 16_000
N_FFT = 512
HOP = 160
MELS = 80
MELS_PER_FRAME = 8
SAMPLES_PER_FRAME = HOP * MELS_PER_FRAME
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
    # A fixed starting phase makes the audio a function of the frames alone.
    phase = torch.rand(magnitude.T.shape, generator=torch.Generator().manual_seed(0)).T
    spectrum = torch.polar(magnitude, 2 * torch.pi * phase.to(mels.device))
    previous = torch.zeros_like(spectrum)
    for _ in range(_ITERATIONS):
        rebuilt = _stft(torch.istft(spectrum, N_FFT, HOP, window=window))
        spectrum = magnitude * torch.sgn(rebuilt - _MOMENTUM / (1 + _MOMENTUM) * previous)
        previous = rebuilt
    return torch.istft(spectrum, N_FFT, HOP, window=window)
