"""The [patching] table of a study file."""

from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator

from mechinterp.experiments.patching.site import AUTOMATIC, Site
from mechinterp.sampling import Settings


class Thresholds(Settings):
    """What a result must reach. A run fixes these before it makes any audio."""

    bound: float = Field(default=0.5, gt=0)  # of a full transfer, for a null
    p1_ratio: float = Field(default=0.5, gt=0)
    worst_cell: float = Field(default=0.25, gt=0)  # of a full transfer
    p3_points: float = Field(default=15, ge=0)
    destroyed: float = Field(default=0.25, ge=0, le=1)  # the share of runs that a steering dose may ruin
    alpha: float = Field(default=0.05, gt=0, lt=1)


class Patching(Settings):
    """docs/patching.md describes each setting."""

    site: str | None = None
    layers: list[int] | None = Field(default=None, min_length=1)
    frames: tuple[int, int] | None = None
    protocol: Literal["decode", "resume"] = "decode"
    rank: int = Field(default=1, ge=1, le=32)
    templates: list[str] = Field(default=["t1", "t3", "t5"], min_length=2)
    counts: list[int] = Field(default=[16, 24, 32], min_length=1)
    seeds: list[int] = Field(default=[0, 1], min_length=1)
    doses: list[float] = Field(default=[1, 2, 4, 8, 16], min_length=1)
    thresholds: Thresholds = Thresholds()

    @property
    def leaves_site_open(self) -> bool:
        return not (self.site or self.layers or self.frames or self.protocol == "resume")

    def at(self, site: str) -> Self:
        """At this site, without the settings that it takes the place of."""
        new = Site() if (is_open := site == AUTOMATIC) else Site.parsed(site)
        blocks = {"layers": None} if new.layers or is_open else {}
        window = {"frames": None, "protocol": "decode"} if new.on_text or is_open else {}
        return self.updated(site=site, **blocks, **window)

    @model_serializer(mode="wrap")
    def _without_an_unset_site(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that tables from before this setting stay equal, and their results stand."""
        return {name: value for name, value in dump(self).items() if name != "site" or value}

    @field_validator("site")
    @classmethod
    def _unset_if_automatic(cls, site: str | None) -> str | None:
        return None if site == AUTOMATIC else site

    @model_validator(mode="after")
    def _suits_its_site(self) -> Self:
        site = Site.parsed(self.site)
        if site.layers and self.layers:
            raise ValueError(f"The patching site {self.site} names its blocks. Remove layers.")
        if site.on_text and (self.frames or self.protocol == "resume"):
            raise ValueError(
                f"The patching site {self.site} has no window of frames. Remove frames and protocol."
            )
        return self

    @field_validator("layers", "templates", "counts", "seeds", "doses")
    @classmethod
    def _distinct(cls, values: list | None) -> list | None:
        if values and len(set(values)) < len(values):
            raise ValueError(f"A value is listed twice in the patching setting {values}.")
        return values

    @field_validator("doses")
    @classmethod
    def _with_the_plain_dose(cls, doses: list[float]) -> list[float]:
        if min(doses) <= 0 or 1 not in doses:
            raise ValueError(f"Patching doses must be positive and include 1, not {doses}.")
        return doses

    @field_validator("frames")
    @classmethod
    def _a_window(cls, frames: tuple[int, int] | None) -> tuple[int, int] | None:
        if frames and not 0 <= frames[0] < frames[1]:
            raise ValueError(f"Patching frames are [first, one past the last], not {list(frames)}.")
        return frames
