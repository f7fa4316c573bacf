"""The velocity network: F5-TTS's diffusion transformer, with its blocks called in any layout."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from mechinterp.accel.cpu_kernels import attention_by_head
from mechinterp.accel.linear import onednn_wins_on_many_rows
from mechinterp.flow.settings import POSITION_GROUPS, Architecture
from mechinterp.flow.text_encoder import TextEncoder, frequencies

_TIME_WIDTH, _POSITION_KERNEL = 256, 31
# With fewer, the calls cost more than they save. With more, one head's matrix leaves the cache.
_FRAMES_BY_HEAD = range(320, 2048)


class Conditions(NamedTuple):
    """What stays the same from one flow time to the next."""

    context: Float[Tensor, "item frame width"]  # the text and the known audio, projected
    valid: Bool[Tensor, "item frame"] | None  # None if no row is padded
    cosines: Float[Tensor, "frame 1 head width"]
    sines: Float[Tensor, "frame 1 head width"]


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def _attention(
    query: Float[Tensor, "item head frame width"],
    key: Tensor,
    value: Tensor,
    valid: Bool[Tensor, "item frame"] | None,
) -> Float[Tensor, "item frame head width"]:
    if (
        torch.is_grad_enabled()
        or query.shape[2] not in _FRAMES_BY_HEAD
        or not onednn_wins_on_many_rows(query)
    ):
        mask = None if valid is None else valid[:, None, None]
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
    lengths = [None] * len(query) if valid is None else valid.sum(1).tolist()
    rows = zip(query, key, value, lengths, strict=True)
    return torch.stack([attention_by_head(q, k[:, :n], v[:, :n], q.shape[2] ** -0.5) for q, k, v, n in rows])


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, inner = architecture.width, architecture.heads * architecture.head_width
        self.heads = architecture.heads
        self.modulation = nn.Linear(width, 6 * width)
        self.query_key_value = nn.Linear(width, 3 * inner)
        self.attended = nn.Linear(inner, width)
        self.up = nn.Linear(width, architecture.feed_forward * width)
        self.down = nn.Linear(architecture.feed_forward * width, width)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(
        self, x: Float[Tensor, "item frame width"], time: Float[Tensor, "#item 1 width"], given: Conditions
    ) -> Float[Tensor, "item frame width"]:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time).chunk(6, -1)
        projected = self.query_key_value(_modulated(x, shift, scale)).unflatten(-1, (3, self.heads, -1))
        pair, value = projected.split([2, 1], 2)
        pair = pair * given.cosines + pair.roll(pair.shape[-1] // 2, -1) * given.sines
        query, key = pair.to(value.dtype).permute(2, 0, 3, 1, 4)
        mixed = _attention(query, key, value[:, :, 0].transpose(1, 2), given.valid)
        x = torch.addcmul(x, gate, self.dropout(self.attended(mixed.flatten(2))))
        wide = functional.gelu(self.up(_modulated(x, mlp_shift, mlp_scale)), approximate="tanh")
        return torch.addcmul(x, mlp_gate, self.down(self.dropout(wide)))


class Call(nn.Module):
    """One visit to a block. It owns no weights; it gives each visit a place of its own for hooks."""

    def forward(self, x: Tensor, block: nn.Module, time: Tensor, given: Conditions) -> Tensor:
        return block(x, time, given)


class DiT(nn.Module):
    def __init__(self, architecture: Architecture, symbols: int, features: int) -> None:
        super().__init__()
        self.architecture, width = architecture, architecture.width
        self.time = nn.Sequential(
            nn.Linear(_TIME_WIDTH, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.text = TextEncoder(architecture, symbols)
        self.noisy = nn.Linear(features, width, bias=False)
        self.context = nn.Linear(features + architecture.text_width, width)
        self.positions = nn.ModuleList(
            nn.Conv1d(width, width, _POSITION_KERNEL, padding=_POSITION_KERNEL // 2, groups=POSITION_GROUPS)
            for _ in range(2)
        )
        blocks = [Block(architecture) for _ in set(architecture.layout)]
        self.blocks = nn.ModuleList(blocks)
        self.calls = nn.ModuleList(Call() for _ in architecture.layout)
        self.modulation = nn.Linear(width, 2 * width)
        self.velocity = nn.Linear(width, features)
        for layer in (self.modulation, self.velocity, *(block.modulation for block in blocks)):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def conditions(
        self,
        text: Int[Tensor, "item text"],
        known: Float[Tensor, "item frame feature"],
        valid: Bool[Tensor, "item frame"],
        text_dropped: Bool[Tensor, " item"],
    ) -> Conditions:
        context = self.context(torch.cat([known, self.text(text, valid, text_dropped)], -1))
        shape, device = self.architecture, known.device
        half = shape.head_width // 2
        angles = torch.arange(known.shape[1], device=device)[:, None] * frequencies(half, half, device)
        turning = torch.arange(shape.heads, device=device) < (shape.rotary_heads or shape.heads)
        angles = angles[:, None, None] * turning[:, None]
        cosines, sines = angles.cos().tile(2), torch.cat([-angles.sin(), angles.sin()], -1)
        return Conditions(context, None if valid.all() else valid, cosines, sines)

    def forward(
        self, noisy: Float[Tensor, "item frame feature"], time: Float[Tensor, "#item"], given: Conditions
    ) -> Float[Tensor, "item frame feature"]:
        half = _TIME_WIDTH // 2
        angles = 1000 * time[:, None, None] * frequencies(half, half - 1, time.device)
        when = self.time(torch.cat([angles.sin(), angles.cos()], -1).to(noisy.dtype))
        x = self.noisy(noisy) + given.context
        local = x.mT
        for convolution in self.positions:
            local = local if given.valid is None else local * given.valid[:, None]
            local = functional.mish(convolution(local))
        x = (x + local.mT).to(noisy.dtype)
        for call, block in zip(self.calls, self.architecture.layout, strict=True):
            x = call(x, self.blocks[block], when, given)
        scale, shift = self.modulation(when).chunk(2, -1)
        return self.velocity(_modulated(x, shift, scale))


def parameter_count(architecture: Architecture, symbols: int, features: int) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in DiT(architecture, symbols, features).parameters())
