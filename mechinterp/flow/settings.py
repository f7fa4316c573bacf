"""The settings of a flow model and of its training. The defaults are the paper's, or else F5-TTS's."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mechinterp.flow.layouts import PRESETS, Layout, layout_of
from mechinterp.sampling import Settings

POSITION_GROUPS = 16


class Architecture(Settings):
    layout: Layout = PRESETS["baseline"]
    width: int = Field(default=768, ge=POSITION_GROUPS, le=16_384, multiple_of=POSITION_GROUPS)
    heads: int = Field(default=12, ge=1, le=256)
    head_width: int = Field(default=64, ge=2, le=1024, multiple_of=2)
    feed_forward: int = Field(default=2, ge=1, le=16)  # times the width
    text_width: int = Field(default=512, ge=2, le=16_384, multiple_of=2)
    text_blocks: int = Field(default=4, ge=1, le=64)
    # F5-TTS pads the text with filler to the audio's length; its first release left the filler unmasked.
    text: Literal["padded", "padded-unmasked", "stretched"] = "padded"
    rotary_heads: int | None = Field(default=None, ge=1)  # None is all of them
    dropout: float = Field(default=0.1, ge=0, lt=1)
    features: Literal["mel", "compact"] = "mel"
    plain_text: bool = False  # lower case, without punctuation

    @field_validator("layout", mode="before")
    @classmethod
    def _named_or_listed(cls, given: Any) -> Layout:
        return layout_of(given)


class Training(Settings):
    updates: int = Field(default=500_000, ge=1)
    batch_frames: int = Field(default=38_400, ge=1)
    batch_clips: int = Field(default=64, ge=1)
    batches_per_update: int = Field(default=8, ge=1)  # over all processes together
    # Join this many clips into each utterance. The upper end is reached after `join_ramp` of the updates.
    join: tuple[int, int] = (1, 1)
    join_ramp: float = Field(default=0.5, gt=0, le=1)
    learning_rate: float = Field(default=7.5e-5, gt=0)
    muon_rate: float | None = Field(default=None, gt=0)  # with this, Muon trains the hidden matrices
    warmup: int = Field(default=20_000, ge=0)
    decay_share: float = Field(default=1.0, gt=0, le=1)  # of the updates after the warm-up
    max_grad_norm: float = Field(default=1.0, gt=0)
    ema: float = Field(default=0.9999, ge=0, lt=1)
    ema_every: int = Field(default=10, ge=1)
    masked_share: tuple[float, float] = (0.7, 1.0)
    time_power: float = Field(default=1.0, gt=0)  # above 1, training dwells on early flow times
    drop_audio: float = Field(default=0.3, ge=0, le=1)
    drop_both: float = Field(default=0.2, ge=0, le=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    seed: int = Field(default=0, ge=0)
    checkpoint_every: int = Field(default=5000, ge=1)

    @model_validator(mode="after")
    def _ordered_ranges(self) -> Self:
        if not 1 <= self.join[0] <= self.join[1] <= 1000:
            raise ValueError(f"join must be [fewest, most] clips, from 1 to 1000, not {list(self.join)}.")
        if not 0 < self.masked_share[0] <= self.masked_share[1] <= 1:
            raise ValueError("masked_share must be [least, most], above 0 and at most 1.")
        return self
