"""A wav2vec2 model rearranged for a CPU. It computes the same function, in float32.

The stock convolutions spend most of their time moving very long activations through memory. Here
the audio goes through all of them a second at a time, and every product goes through oneDNN.
"""

from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface

from mechinterp.compute.cpu_kernels import attention_by_head, channels_last
from mechinterp.compute.linear import onednn_applies, onednn_linear, packed

_TILE_FRAMES = 50
_ATTENTION = "mechinterp_one_clip"


class _TiledEncoder(nn.Module):
    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers
        self.weights = [rearrange(x.conv.weight, "out inputs tap -> out (tap inputs)") for x in layers]
        self.weights[1:] = map(packed, self.weights[1:])
        self.hop, self.reach = 1, 1  # samples between frames, and samples that one frame sees
        for layer in layers:
            self.reach += (layer.conv.kernel_size[0] - 1) * self.hop
            self.hop *= layer.conv.stride[0]

    def _first_layer(self, audio: Float[Tensor, " sample"]) -> tuple[Tensor, Tensor | None]:
        """Its weight and bias, with any group norm folded in.

        That norm standardises each channel over the whole clip. A channel is linear in the
        samples, so its mean and variance follow from theirs, before any tile is computed.
        """
        conv, norm = self.layers[0].conv, getattr(self.layers[0], "layer_norm", None)
        if not isinstance(norm, nn.GroupNorm):
            return self.weights[0], conv.bias
        taps, weight = audio.double().unfold(0, conv.kernel_size[0], conv.stride[0]), self.weights[0].double()
        variance = ((weight @ taps.T.cov(correction=0)) * weight).sum(1)
        weight = weight * (norm.weight / (variance + norm.eps).sqrt())[:, None]
        return weight.float(), (norm.bias - weight @ taps.mean(0)).float()

    def forward(self, input_values: Float[Tensor, "1 sample"]) -> Float[Tensor, "1 width frame"]:
        (audio,), step, tiles = input_values, _TILE_FRAMES * self.hop, []
        first = self._first_layer(audio)
        for start in range(0, len(audio) - self.reach + 1, step):
            hidden = audio[start : start + step - self.hop + self.reach, None]
            for i, layer in enumerate(self.layers):
                taps = hidden.unfold(0, layer.conv.kernel_size[0], layer.conv.stride[0]).mT.flatten(1)
                weight, bias = (self.weights[i], layer.conv.bias) if i else first
                hidden = onednn_linear(weight, bias, taps.contiguous())
                if isinstance(norm := getattr(layer, "layer_norm", None), nn.LayerNorm):
                    hidden = norm(hidden)
                hidden = layer.activation(hidden)
            tiles.append(hidden)
        return torch.cat(tiles).T[None]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Float[Tensor, "1 frame head width"], None]:
    return attention_by_head(query[0], key[0], value[0], scaling)[None], None


def speed_up(model: Any) -> None:
    """Change a wav2vec2 CTC model in place, for one clip at a time. Other models stay as they are."""
    stack = getattr(model, "wav2vec2", None)
    if stack is None or not onednn_applies(next(model.parameters())):
        return
    stack.feature_extractor = _TiledEncoder(stack.feature_extractor.conv_layers)
    AttentionInterface.register(_ATTENTION, _attention)
    model.config._attn_implementation = _ATTENTION
    conv = stack.encoder.pos_conv_embed.conv
    weight = conv.weight[:, :, None].contiguous(memory_format=torch.channels_last)
    conv.forward = partial(channels_last, conv, weight)
