"""Sampling noise as a pure function of (text, seed, step, stream, token).

No generator state is carried, so a take's noise cannot depend on its batch or its device, and an
edited run shares its baseline's noise token for token.
"""

from jaxtyping import Float, Int
from torch import Tensor

# SplitMix64 (Steele, Lea and Flood, 2014), as signed integers; torch's int64 arithmetic wraps.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def gumbel(
    keys: Int[Tensor, " item"],
    step: int | Int[Tensor, "item 1"],
    stream: int,
    tokens: Int[Tensor, "#item token"],
) -> Float[Tensor, "item token"]:
    counter = tokens + ((step << 32) | (stream << 24))
    x = keys[:, None] + counter * _GOLDEN
    x = (x ^ _shift(x, 30)) * _MULTIPLIERS[0]
    x = (x ^ _shift(x, 27)) * _MULTIPLIERS[1]
    uniform = (_shift(x ^ _shift(x, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()
