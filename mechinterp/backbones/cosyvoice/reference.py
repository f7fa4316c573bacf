"""What CosyVoice2 takes from a reference clip, through the two ONNX models in its checkpoint."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import WhisperFeatureExtractor

from mechinterp.backbones.spectra import hifigan_mel, kaldi_fbank
from mechinterp.backbones.voice import Voice
from mechinterp.checkpoints.onnx import session_of

SAMPLE_RATE, MELS_A_TOKEN = 24_000, 2
_LISTENING_RATE = 16_000


class Reference(NamedTuple):
    tokens: Int[Tensor, " frame"]
    mels: Float[Tensor, "mel_frame mel"]
    speaker: Float[Tensor, "1 width"]


def _run(path: Path, *inputs: np.ndarray) -> Tensor:
    session = session_of(path.read_bytes(), str(path))
    named = {slot.name: value for slot, value in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, named)[0])


def reference_of(voice: Voice, folder: Path, top_hz: float) -> Reference:
    heard = voice.at(_LISTENING_RATE)
    extractor = WhisperFeatureExtractor(feature_size=128)
    whisper = extractor(
        heard.numpy(), sampling_rate=_LISTENING_RATE, padding="longest", return_tensors="np"
    ).input_features
    lengths = np.array([whisper.shape[2]], np.int32)
    tokens = _run(folder / "speech_tokenizer_v2.onnx", whisper, lengths).ravel().long()
    bank = kaldi_fbank(heard)
    speaker = _run(folder / "campplus.onnx", (bank - bank.mean(0))[None].numpy()).reshape(1, -1)
    mels = hifigan_mel(voice.at(SAMPLE_RATE), 1920, 480, 80, top_hz)
    length = min(len(tokens), len(mels) // MELS_A_TOKEN)
    return Reference(tokens[:length], mels[: MELS_A_TOKEN * length], speaker)
