"""UTMOS (Saeki and others, 2022): the strong learner, from the weights that SpeechMOS released."""

from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import Wav2Vec2Config, Wav2Vec2Model

from mechinterp.accel.linear import fast_linear
from mechinterp.checkpoints.loading import digest_of, expecting
from mechinterp.checkpoints.weights import filled, read_weights, under
from mechinterp.flow.evaluation.quality.fairseq import converted

RELEASE = "https://github.com/tarepan/SpeechMOS/releases/download/v1.0.0/utmos22_strong_step7459_v1.pt"
_LISTENER, _RECURRENT, _HIDDEN = 128, 512, 2048


class _Strong(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.wav2vec2 = Wav2Vec2Model(Wav2Vec2Config(**config))
        self.domain_emb, self.judge_emb = (nn.Parameter(torch.empty(1, _LISTENER)) for _ in range(2))
        self.blstm = nn.LSTM(config["hidden_size"] + 2 * _LISTENER, _RECURRENT, bidirectional=True)
        self.projection = nn.Sequential(nn.Linear(2 * _RECURRENT, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1))

    def forward(self, audio: Float[Tensor, " sample"]) -> Float[Tensor, ""]:
        states = self.wav2vec2(audio[None])[0][0]
        listener = torch.cat([self.domain_emb, self.judge_emb], 1).expand(len(states), -1)
        return 3 + 2 * self.projection(self.blstm(torch.cat([states, listener], 1))[0]).mean()


class Utmos:
    def __init__(self, path: Path, device: torch.device) -> None:
        checkpoint, self._device, self.revision = read_weights(path), device, digest_of([path])
        with expecting(str(path), "UTMOS"):
            encoder, config = converted(under(checkpoint, "wav2vec2."))
        weights = {key: value for key, value in checkpoint.items() if not key.startswith("wav2vec2.")}
        weights |= {f"wav2vec2.{key}": value for key, value in encoder.items()}
        self._net = filled(lambda: _Strong(config), weights, str(path)).to(device)

    def __call__(self, audio: Float[Tensor, " sample"]) -> float:
        with fast_linear(self._net):
            return float(self._net(audio.to(self._device)))
