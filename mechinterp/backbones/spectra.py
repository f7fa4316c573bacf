"""The log-mel spectrograms that vocoders and speaker encoders read."""

from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function


@cache
def _bank(rate: int, window: int, mels: int, top_hz: float, slaney: bool) -> Float[Tensor, "mel bin"]:
    norm, scale = ("slaney", "slaney") if slaney else (None, "htk")
    return torch.from_numpy(mel_filter_bank(window // 2 + 1, mels, 0, top_hz, rate, norm, scale).T).float()


def _magnitudes(audio: Float[Tensor, " sample"], window: int, hop: int, padding: int) -> Tensor:
    padded = torch.nn.functional.pad(audio[None], (padding, padding), mode="reflect")[0]
    return torch.stft(
        padded, window, hop, window=torch.hann_window(window), center=False, return_complex=True
    ).abs()


def vocos_mel(audio: Float[Tensor, " sample"]) -> Float[Tensor, "frame mel"]:
    """Of 24 kHz audio: 100 HTK bands, 93.75 centred frames a second."""
    return (_bank(24_000, 1024, 100, 12_000, False) @ _magnitudes(audio, 1024, 256, 512)).clamp(1e-5).log().T


def hifigan_mel(
    audio: Float[Tensor, " sample"], window: int, hop: int, mels: int, top_hz: float
) -> Float[Tensor, "frame mel"]:
    """Of 24 kHz audio: Slaney bands, and one frame for each whole hop."""
    magnitudes = (_magnitudes(audio, window, hop, (window - hop) // 2).square() + 1e-9).sqrt()
    return (_bank(24_000, window, mels, top_hz, True) @ magnitudes).clamp(1e-5).log().T


def kaldi_fbank(audio: Float[Tensor, " sample"]) -> Float[Tensor, "frame mel"]:
    """Of 16 kHz audio: Kaldi's 80 log energies, 100 frames a second, without dither."""
    bank = mel_filter_bank(257, 80, 20, 8000, 16_000, mel_scale="kaldi", triangularize_in_mel_space=True)
    energies = spectrogram(
        audio.numpy(),
        window_function(400, "povey", periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2.0,
        center=False,
        preemphasis=0.97,
        mel_filters=bank,
        mel_floor=torch.finfo(torch.float32).eps,
        log_mel="log",
        remove_dc_offset=True,
    )
    return torch.from_numpy(energies).T
