"""The Vocos vocoder for 24 kHz mel frames (Siuzdak, 2023), reading the released checkpoint."""

from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechinterp.accel.linear import fast_linear
from mechinterp.checkpoints.loading import checkpoint_file
from mechinterp.checkpoints.weights import filled, read_weights
from mechinterp.errors import UserError

RELEASED = "charactr/vocos-mel-24khz"
_MELS, _WINDOW, _HOP, _LOUDEST = 100, 1024, 256, 100.0


class _Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, x: Float[Tensor, "frame width"]) -> Float[Tensor, "frame width"]:
        return x + self.gamma * self.pwconv2(nn.functional.gelu(self.pwconv1(self.norm(self.dwconv(x.T).T))))


class Vocos(nn.Module):
    """Its parts are named as in the checkpoint."""

    def __init__(self, width: int, inner: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Conv1d(_MELS, width, 7, padding=3)
        self.norm, self.final_layer_norm = (nn.LayerNorm(width, eps=1e-6) for _ in range(2))
        self.convnext = nn.Sequential(*(_Block(width, inner) for _ in range(depth)))
        self.out = nn.Linear(width, _WINDOW + 2)

    @classmethod
    def load(cls, source: str) -> Self:
        weights = {
            key.partition(".")[2]: value
            for key, value in read_weights(checkpoint_file(source, "pytorch_model.bin")).items()
            if not key.startswith(("feature_extractor.", "head.istft."))
        }
        if (first := weights.get("convnext.0.pwconv2.weight")) is None:
            raise UserError(f"{source!r} is not a Vocos checkpoint for mel frames.")
        depth = sum(key.endswith(".gamma") for key in weights)
        return filled(lambda: cls(first.shape[0], first.shape[1], depth), weights, source)

    def forward(self, mels: Float[Tensor, "frame mel"]) -> Float[Tensor, " sample"]:
        if len(mels) < 2:
            return mels.new_zeros(0)
        with fast_linear(self):
            x = self.final_layer_norm(self.convnext(self.norm(self.embed(mels.T).T)))
            level, phase = self.out(x).T.chunk(2)
        spectrum = torch.polar(level.exp().clamp(max=_LOUDEST), phase)
        return torch.istft(spectrum, _WINDOW, _HOP, window=torch.hann_window(_WINDOW, device=mels.device))
