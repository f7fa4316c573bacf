"""A wav2vec2 model rearranged for a CPU. It computes the same function, in float32.

The stock convolutions spend most of their time moving very long activations through memory. Here
the audio goes through all of them a second at a time, and every product goes through oneDNN.
"""

from functools import cached_property, partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mechinterp.accel.agreement import agrees, noise
from mechinterp.accel.cpu_kernels import attention_by_head
from mechinterp.accel.linear import onednn_applies, onednn_linear, onednn_wins_on_many_rows, packed
from mechinterp.accel.overrides import is_altered

_TILE_FRAMES = 50
_ATTENTION = "mechinterp_one_clip"


def _is_one_clip(x: Float[Tensor, "item ..."]) -> bool:
    return len(x) == 1 and not x.requires_grad


class _TiledEncoder:
    def __init__(self, encoder: Any) -> None:
        self.encoder, self.layers = encoder, encoder.conv_layers
        self.hop, self.reach = 1, 1  # samples between frames, and samples that one frame sees
        for layer in self.layers:
            self.reach += (layer.conv.kernel_size[0] - 1) * self.hop
            self.hop *= layer.conv.stride[0]

    @cached_property
    def weights(self) -> list[Tensor]:
        first, *rest = (rearrange(x.conv.weight, "out inputs tap -> out (tap inputs)") for x in self.layers)
        return [first, *map(packed, rest)]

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

    def forward(self, input_values: Float[Tensor, "item sample"]) -> Float[Tensor, "item width frame"]:
        plain = partial(type(self.encoder).forward, self.encoder)
        if (
            _is_one_clip(input_values)
            and onednn_applies(input_values)
            and not is_altered(self.layers.modules())
        ):
            trial = noise(1, self.reach + 2 * self.hop)  # three frames, so that two tiles meet
            if agrees(self, "the tiled encoder", lambda: self._tiled(trial, 2), lambda: plain(trial), 1e-3):
                return self._tiled(input_values, _TILE_FRAMES)
        return plain(input_values)

    def _tiled(self, clips: Float[Tensor, "1 sample"], tile_frames: int) -> Float[Tensor, "1 width frame"]:
        (audio,), step, tiles = clips, tile_frames * self.hop, []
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
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Float[Tensor, "item frame head width"], None]:
    if mask is not None or not (_is_one_clip(query) and onednn_wins_on_many_rows(query)):
        return sdpa_attention_forward(module, query, key, value, mask, **given)
    return attention_by_head(query[0], key[0], value[0], given["scaling"])[None], None


def speed_up(model: Any) -> None:
    """Change a wav2vec2 CTC model in place. Other models stay as they are.

    Each part decides at every call, and runs as transformers' own for a batch or with fast paths off.
    """
    stack = getattr(model, "wav2vec2", None)
    if stack is None or model.device.type != "cpu":
        return
    stack.feature_extractor.forward = _TiledEncoder(stack.feature_extractor).forward
    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    model.config._attn_implementation = _ATTENTION
