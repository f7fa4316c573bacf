"""What a patching result must reach. A run fixes these before it makes any audio."""

from pydantic import BaseModel, ConfigDict, Field


class Thresholds(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    bound: float = Field(default=0.5, gt=0)  # of a full transfer, for a null
    p1_ratio: float = Field(default=0.5, gt=0)
    worst_cell: float = Field(default=0.25, gt=0)  # of a full transfer
    p3_points: float = Field(default=15, ge=0)
    destroyed: float = Field(default=0.25, ge=0, le=1)  # the share of runs that a steering dose may ruin
    alpha: float = Field(default=0.05, gt=0, lt=1)
