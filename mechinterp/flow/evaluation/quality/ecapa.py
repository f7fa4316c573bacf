"""The speaker model behind published SIM-o: an ECAPA-TDNN over WavLM's layers, from Microsoft's UniSpeech.

Its parts are named as in wavlm_large_finetune.pth.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import instance_norm, layer_norm, relu
from transformers import WavLMConfig, WavLMModel

_CHANNELS, _POOLED, _BOTTLENECK, _GROUPS, _SIZE = 512, 1536, 128, 8, 256
Frames = Float[Tensor, "1 channel frame"]


class _Convolution(nn.Module):
    def __init__(self, inputs: int, kernel: int) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv1d(inputs, _CHANNELS, kernel, padding="same"), nn.BatchNorm1d(_CHANNELS)

    def forward(self, x: Frames) -> Frames:
        return self.bn(relu(self.conv(x)))


class _Block(nn.Module):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        width, chained = _CHANNELS // _GROUPS, range(_GROUPS - 1)
        self.Conv1dReluBn1, self.Conv1dReluBn2 = _Convolution(_CHANNELS, 1), _Convolution(_CHANNELS, 1)
        self.convs = nn.ModuleList(
            nn.Conv1d(width, width, 3, padding="same", dilation=dilation) for _ in chained
        )
        self.bns = nn.ModuleList(nn.BatchNorm1d(width) for _ in chained)
        self.linear1, self.linear2 = nn.Linear(_CHANNELS, _BOTTLENECK), nn.Linear(_BOTTLENECK, _CHANNELS)

    def forward(self, x: Frames) -> Frames:
        groups = list(self.Conv1dReluBn1(x).chunk(_GROUPS, 1))
        for i, (convolution, norm) in enumerate(zip(self.convs, self.bns, strict=True)):
            groups[i] = norm(relu(convolution(groups[i] + groups[i - 1] if i else groups[i])))
        mixed = self.Conv1dReluBn2(torch.cat(groups, 1))
        return x + mixed * self.linear2(relu(self.linear1(mixed.mean(2)))).sigmoid()[..., None]


class Ecapa(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.wavlm = WavLMModel(WavLMConfig(**config))
        self.feature_weight = nn.Parameter(torch.empty(config["num_hidden_layers"] + 1))
        self.layer1 = _Convolution(config["hidden_size"], 5)
        self.layer2, self.layer3, self.layer4 = _Block(2), _Block(3), _Block(4)
        self.conv = nn.Conv1d(3 * _CHANNELS, _POOLED, 1)
        self.linear1, self.linear2 = nn.Conv1d(_POOLED, _BOTTLENECK, 1), nn.Conv1d(_BOTTLENECK, _POOLED, 1)
        self.bn, self.linear = nn.BatchNorm1d(2 * _POOLED), nn.Linear(2 * _POOLED, _SIZE)

    def forward(self, audio: Float[Tensor, " sample"]) -> Float[Tensor, " width"]:
        outputs = self.wavlm(layer_norm(audio, audio.shape)[None], output_hidden_states=True)
        layers = torch.stack([*outputs.hidden_states[:-1], outputs.last_hidden_state], -1)
        stages = [self.layer1(instance_norm((layers @ self.feature_weight.softmax(0)).mT))]
        for block in self.layer2, self.layer3, self.layer4:
            stages.append(block(stages[-1]))
        x = relu(self.conv(torch.cat(stages[1:], 1)))
        weights = self.linear2(self.linear1(x).tanh()).softmax(2)
        mean = (weights * x).sum(2)
        deviation = ((weights * x.square()).sum(2) - mean.square()).clamp(min=1e-9).sqrt()
        return self.linear(self.bn(torch.cat([mean, deviation], 1)))[0]
