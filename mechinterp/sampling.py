"""Sampling settings, shared by backbones, the engine and study files."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field


class Sampling(BaseModel):
    """Applied in the order penalty, temperature, top-k, top-p, min-p, as in transformers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(default=1.0, ge=0)  # 0 is greedy
    top_k: int = Field(default=0, ge=0)  # 0 keeps every token
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    # Draw again from the full distribution when a token, counting itself, exceeds this share of
    # the last ten. None turns the rule off.
    repetition_aware: float | None = Field(default=None, ge=0)

    def updated(self, **changes: Any) -> Self:
        return type(self)(**(self.model_dump() | changes))
