"""Flow matching on a masked span, with the audio prompt and the text dropped at random."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechinterp.flow.dit import DiT
from mechinterp.flow.settings import Training


class Batch(NamedTuple):
    features: Float[Tensor, "item frame feature"]
    frames: Int[Tensor, " item"]
    text: Int[Tensor, "item text"]


def along_the_flow(noise: Tensor, features: Tensor, time: Float[Tensor, "#item"]) -> Tensor:
    """The straight path from noise at time 0 to speech at time 1."""
    return torch.lerp(noise, features, time[:, None, None])


class FlowLoss(nn.Module):
    """A module, so that distributed training sees the text encoder and the blocks as one pass."""

    def __init__(self, network: DiT, training: Training) -> None:
        super().__init__()
        self.network, self.settings = network, training

    def forward(self, batch: Batch) -> Float[Tensor, ""]:
        features, frames, text = batch
        time, share, start, audio_draw, both_draw = torch.rand(5, len(frames), device=frames.device)
        time = time**self.settings.time_power
        least, most = self.settings.masked_share
        length = ((least + (most - least) * share) * frames).ceil()
        first = (start * (frames - length + 1)).floor()
        place = torch.arange(features.shape[1], device=frames.device)
        valid = place < frames[:, None]
        masked = (place >= first[:, None]) & (place < (first + length)[:, None])
        text_dropped = both_draw < self.settings.drop_both
        audio_dropped = text_dropped | (audio_draw < self.settings.drop_audio)
        known = features * (~masked & ~audio_dropped[:, None])[..., None]
        noise = torch.randn_like(features)
        given = self.network.conditions(text, known, valid, text_dropped)
        velocity = self.network(along_the_flow(noise, features, time), time, given)
        error = (velocity.float() - (features - noise)).square().mean(-1)
        return (error * masked).sum() / masked.sum()
