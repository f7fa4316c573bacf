"""How each kind of model samples: shared by adapters, the engine and study files."""

import hashlib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from mechinterp.errors import validated


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def updated(self, **changes: Any) -> Self:
        return validated(type(self), self.model_dump() | changes)


class Sampling(Settings):
    """Applied in the order penalty, temperature, top-k, top-p, min-p, as in transformers."""

    temperature: float = Field(default=1.0, ge=0)  # 0 is greedy, in every codebook
    top_k: int = Field(default=0, ge=0)  # 0 keeps every token
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    # Draw again from the full distribution when a token, counting itself, exceeds this share of
    # the last ten. None turns the rule off.
    repetition_aware: float | None = Field(default=None, ge=0)
    # CosyVoice's two departures: the second draw cannot give the same token, and top-p is a share of
    # the whole distribution, not of what top-k left.
    redraw_differs: bool = False
    top_p_of_all: bool = False


class Euler(Settings):
    """How a flow model samples."""

    steps: int = Field(default=32, ge=1, le=1024)
    guidance: float = Field(default=2.0, ge=0)
    sway: float = Field(default=-1.0, ge=-1, le=1.75)  # outside this, flow time would run backwards


class Pace(Settings):
    """How VITS and Piper sample."""

    noise: float = Field(default=0.667, ge=0, le=4)
    duration_noise: float = Field(default=0.8, ge=0, le=4)
    rate: float = Field(default=1.0, ge=0.1, le=10)


KINDS = (Sampling, Euler, Pace)


def noise_key(text: str, seed: int) -> int:
    digest = hashlib.blake2b(f"{seed}\0{text}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
