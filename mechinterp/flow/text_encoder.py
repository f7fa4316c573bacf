"""From characters to one vector a frame, by ConvNeXt V2 blocks."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mechinterp.flow.settings import Architecture

FILLER = 0  # symbols are numbered from 1


def frequencies(count: int, steps: int, device: torch.device) -> Float[Tensor, " frequency"]:
    """`count` frequencies that fall from 1 by a factor of 10,000 every `steps`."""
    return 10_000 ** (-torch.arange(count, device=device) / steps)


class _ConvNeXt(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.up = nn.Linear(width, 2 * width)
        self.gain = nn.Parameter(torch.zeros(1, 1, 2 * width))
        self.offset = nn.Parameter(torch.zeros(1, 1, 2 * width))
        self.down = nn.Linear(2 * width, width)

    def forward(
        self, x: Float[Tensor, "item position width"], inside: Bool[Tensor, "item position 1"]
    ) -> Float[Tensor, "item position width"]:
        wide = nn.functional.gelu(self.up(self.norm(self.mix(x.mT).mT)))
        # This norm runs along the sequence, so the batch's padding must stay out of it.
        response = torch.linalg.vector_norm(wide * inside, dim=1, keepdim=True)
        response = response / (response.mean(-1, keepdim=True) + 1e-6)
        return x + self.down(wide * (1 + self.gain * response) + self.offset)


class TextEncoder(nn.Module):
    def __init__(self, architecture: Architecture, symbols: int) -> None:
        super().__init__()
        self.mode = architecture.text
        self.embedding = nn.Embedding(symbols + 1, architecture.text_width)
        self.blocks = nn.ModuleList(
            _ConvNeXt(architecture.text_width) for _ in range(architecture.text_blocks)
        )

    def forward(
        self,
        text: Int[Tensor, "item text"],
        valid: Bool[Tensor, "item frame"],
        dropped: Bool[Tensor, " item"],
    ) -> Float[Tensor, "item frame width"]:
        """Rows that are `dropped` read as filler of the text's length."""
        frames = torch.arange(valid.shape[1], device=valid.device)
        if self.mode != "stretched":
            text = nn.functional.pad(text, (0, len(frames) - text.shape[1]))
        written = text != FILLER
        x = self.embedding(text.masked_fill(dropped[:, None], FILLER))
        if self.mode == "stretched":
            x = self._convolved(x, written, written)
            place = (frames + 0.5) * written.sum(1, keepdim=True) / valid.sum(1, keepdim=True)
            return x.gather(1, (place.long() * valid)[..., None].expand(-1, -1, x.shape[2]))
        half = x.shape[2] // 2
        angles = frames[:, None] * frequencies(half, half, x.device)
        x = x + torch.cat([angles.cos(), angles.sin()], -1).to(x.dtype)
        return self._convolved(x, valid, valid & written if self.mode == "padded" else valid)

    def _convolved(
        self,
        x: Float[Tensor, "item position width"],
        inside: Bool[Tensor, "item position"],
        kept: Bool[Tensor, "item position"],
    ) -> Float[Tensor, "item position width"]:
        x = x * kept[..., None]
        for block in self.blocks:
            x = block(x, inside[..., None]) * kept[..., None]
        return x
