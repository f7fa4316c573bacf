"""Euler sampling, with both guidance branches and many utterances in one batch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechinterp.flow.dit import Conditions, DiT
from mechinterp.sampling import Euler


class Utterance(NamedTuple):
    text: Int[Tensor, " text"]  # the prompt's transcript, then the text to say
    prompt: Float[Tensor, "frame feature"]
    lead: int  # frames to cut from the front of the result
    frames: int  # the prompt's included
    noise_seed: int

    def noise(self) -> Float[Tensor, "frame feature"]:
        """Drawn on the CPU, so it depends on neither the batch nor the device."""
        generator = torch.Generator().manual_seed(self.noise_seed)
        return torch.randn(self.frames, self.prompt.shape[1], generator=generator)


def flow_times(euler: Euler) -> Float[Tensor, " time"]:
    even = torch.linspace(0, 1, euler.steps + 1)
    return even + euler.sway * (torch.cos(torch.pi / 2 * even) - 1 + even)


def both_branches(network: DiT, utterances: Sequence[Utterance], guided: bool = True) -> Conditions:
    """Every utterance with its text and prompt; then, if `guided`, every one without them."""
    weight = network.noisy.weight
    frames = torch.tensor([utterance.frames for utterance in utterances])
    valid = torch.arange(int(frames.max())) < frames[:, None]
    text = pad_sequence([utterance.text for utterance in utterances], batch_first=True)
    known = torch.zeros(1 + guided, *valid.shape, weight.shape[1])
    for row, utterance in enumerate(utterances):
        known[0, row, : len(utterance.prompt)] = utterance.prompt
    dropped = torch.arange(len(known) * len(valid)) >= len(valid)
    text, valid = (x.repeat(len(known), 1).to(weight.device) for x in (text, valid))
    return network.conditions(text, known.flatten(0, 1).to(weight), valid, dropped.to(weight.device))


def sample(
    network: DiT, utterances: Sequence[Utterance], euler: Euler
) -> list[Float[Tensor, "frame feature"]]:
    """Each utterance's features, with its prompt's frames cut off."""
    weight, guided = network.noisy.weight, euler.guidance > 0
    given = both_branches(network, utterances, guided)
    x = pad_sequence([utterance.noise() for utterance in utterances], batch_first=True).to(weight.device)
    for now, later in pairwise(flow_times(euler).to(weight.device)):
        branches = (
            network(x.to(weight.dtype).repeat(1 + guided, 1, 1), now[None], given).float().split(len(x))
        )
        x = x + (later - now) * (branches[0] + euler.guidance * (branches[0] - branches[-1]))
    for row, each in zip(x, utterances, strict=True):
        row[: len(each.prompt)] = each.prompt
    return [row[each.lead : each.frames] for row, each in zip(x, utterances, strict=True)]
