"""The study file."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core.core_schema import ValidationInfo

from mechinterp.analysis.thresholds import Thresholds
from mechinterp.errors import UserError, invalid, require_method, unknown
from mechinterp.sampling import Sampling
from mechinterp.stimuli import CONTROL, FAMILIES, REPEATED, SETS
from mechinterp.store.tables import read_text
from mechinterp.study.patch_settings import Patching

STATE_ANALYSES = ("rank", "probe", "flatness")
DEFAULT_ANALYSES = ("behavior", "rank", "jacobian", "probe", "flatness")
_CHOICES = {
    "sets": (*SETS, "custom"),
    "families": FAMILIES,
    "analyses": (*DEFAULT_ANALYSES, "likelihood", "patching"),
}
_FIXED_CONDITIONS = {"greedy": {"temperature": 0.0}, "repetition-aware": {"repetition_aware": 0.1}}
_VALUED_CONDITIONS = {
    "penalty": "repetition_penalty",
    "temperature": "temperature",
    "top-k": "top_k",
    "top-p": "top_p",
    "repetition-aware": "repetition_aware",
}
Whole = Annotated[int, Field(strict=True)]


def is_condition(text: str) -> bool:
    name, _, value = text.partition("=")
    return text in _FIXED_CONDITIONS or (
        name in _VALUED_CONDITIONS and bool(re.fullmatch(r"[0-9]+(\.[0-9]+)?", value))
    )


def condition_changes(condition: str) -> dict[str, float]:
    """What a decoding ablation, such as "greedy" or "penalty=1.3", does to the sampling settings."""
    if not condition:
        return {}
    if condition in _FIXED_CONDITIONS:
        return _FIXED_CONDITIONS[condition]
    name, _, value = condition.partition("=")
    if not is_condition(condition):
        raise unknown(
            "condition",
            condition,
            [*_FIXED_CONDITIONS, *(f"{n}=NUMBER" for n in _VALUED_CONDITIONS)],
        )
    return {_VALUED_CONDITIONS[name]: float(value)}


def _check_sampling(changes: dict[str, Any]) -> None:
    try:
        Sampling(**changes)
    except ValidationError as error:
        raise invalid(error, Sampling.model_fields) from None


class Study(BaseModel):
    """docs/study-file.md describes each setting."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str
    name: str | None = None
    seeds: list[Whole] = Field([0, 1, 2], min_length=1, max_length=1000)
    sets: list[str] | None = None
    stimuli: str | None = None
    families: list[str] | None = None
    templates: list[str] | None = None
    counts: list[Whole] | None = None
    analyses: list[str] = list(DEFAULT_ANALYSES)
    method: str = "default"
    sampling: dict[str, Any] = {}
    conditions: list[str] = []
    budget_s: float | None = Field(None, gt=0, le=3600)
    judge: str | None = None
    other_judges: list[str] = []
    audit: str | None = None
    layers: list[Whole] | None = Field(None, min_length=1)
    attention_layers: list[Whole] | None = None
    q_cells: Literal["all", "headline"] = "all"
    q_windows: Literal["uniform", "words"] = "uniform"
    likelihood_model: str = "openai-community/gpt2"
    patching: Patching = Patching()
    device: str | None = None
    dtype: str | None = None
    batch_size: int | None = Field(None, ge=1)

    @field_validator(
        "seeds", "sets", "families", "templates", "counts", "analyses", "conditions",
        "other_judges", "layers", "attention_layers", mode="before",
    )  # fmt: skip
    @classmethod
    def _as_distinct_list(cls, values: Any, info: ValidationInfo) -> Any:
        # A lone number is ambiguous for seeds (3, or three of them?), so only names may stand alone.
        values = [values] if isinstance(values, str) else values
        if not isinstance(values, list | tuple | range):
            return values
        if info.field_name != "other_judges":
            values = [v.strip().lower() if isinstance(v, str) else v for v in values]
        return [value for i, value in enumerate(values[:2000]) if value not in values[:i]]

    @field_validator(*_CHOICES)
    @classmethod
    def _known_names(cls, names: list[str] | None, info: ValidationInfo) -> list[str] | None:
        field = str(info.field_name)
        for name in names or ():
            if name not in _CHOICES[field]:
                raise unknown(f"name in {field}:", name, _CHOICES[field])
        return names

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        require_method(method.lower())
        return method.lower()

    @field_validator("sampling")
    @classmethod
    def _valid_sampling(cls, changes: dict[str, Any]) -> dict[str, Any]:
        _check_sampling(changes)
        return changes

    @field_validator("conditions")
    @classmethod
    def _valid_conditions(cls, conditions: list[str]) -> list[str]:
        for condition in conditions:
            _check_sampling(condition_changes(condition))
        return [condition for condition in conditions if condition]

    @classmethod
    def of(cls, settings: dict[str, Any], folder: Path = Path()) -> Self:
        """Check settings, and make their paths absolute so that a run resumes from anywhere."""
        settings = {key.lower().replace("-", "_"): value for key, value in settings.items()}
        for key in settings.keys() - cls.model_fields.keys():
            raise unknown("setting", key, cls.model_fields)
        try:
            study = cls(**settings)
        except ValidationError as error:
            raise invalid(
                error, [*cls.model_fields, *Patching.model_fields, *Thresholds.model_fields]
            ) from None

        def located(source: str) -> str:
            path = folder / Path(source).expanduser()
            return str(path.resolve()) if source.startswith((".", "~")) or path.exists() else source

        family, colon, source = study.model.partition(":")
        resolved: dict[str, Any] = {
            "name": study.name or study.model,
            "model": f"{family}:{located(source)}" if colon and source else study.model,
            "other_judges": [located(judge) for judge in study.other_judges],
        }
        for key in ("stimuli", "audit", "judge", "likelihood_model"):
            if value := getattr(study, key):
                resolved[key] = located(value)
        return study.model_copy(update=resolved)

    @classmethod
    def read(cls, path: Path, **overrides: Any) -> Self:
        try:
            settings = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not valid TOML: {error}.") from error
        if "model" in overrides and "model" not in map(str.lower, settings):
            settings["model"] = overrides["model"]
        return cls.of(settings, path.parent).updated(**overrides)

    def updated(self, **overrides: Any) -> Self:
        renamed = {"name": None} if "model" in overrides else {}
        return self.of(self.model_dump() | renamed | overrides)


QUICK = {
    "seeds": [0],
    "families": [REPEATED, CONTROL],
    "q_cells": "headline",
}
