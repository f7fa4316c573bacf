"""The study file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core.core_schema import ValidationInfo

from mechinterp.analysis.thresholds import Thresholds
from mechinterp.errors import UserError, invalid, require_method, unknown
from mechinterp.sampling import KINDS
from mechinterp.stimuli import CONTROL, FAMILIES, REPEATED, SETS
from mechinterp.store.places import label
from mechinterp.store.settings_file import plain_keys, read_settings
from mechinterp.run.conditions import condition_changes
from mechinterp.experiments.patching.settings import Patching

STATE_ANALYSES = ("rank", "probe", "flatness")
DEFAULT_ANALYSES = ("behavior", "rank", "jacobian", "probe", "flatness")
_CHOICES = {
    "sets": (*SETS, "custom"),
    "families": FAMILIES,
    "analyses": (*DEFAULT_ANALYSES, "likelihood", "patching"),
}
Whole = Annotated[int, Field(strict=True)]


def _check_sampling(changes: dict[str, Any]) -> None:
    """Each setting must suit some kind of model. Whether it suits this one is known once that has loaded."""
    kinds = {name: kind for kind in KINDS for name in kind.model_fields}
    for name, value in changes.items():
        if name not in kinds:
            raise unknown("setting", name, kinds)
        kinds[name]().updated(**{name: value})


class Study(BaseModel):
    """docs/study-file.md describes each setting."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str
    name: str | None = None
    voice: str | None = None
    voice_text: str | None = None
    options: dict[str, str | int | bool] = {}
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
    fast_paths: bool = True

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
        settings = plain_keys(settings)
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
            "name": label(study.name or study.model),
            "model": f"{family}:{located(source)}" if colon and source else study.model,
            "other_judges": [located(judge) for judge in study.other_judges],
        }
        for key in ("stimuli", "audit", "judge", "likelihood_model"):
            if value := getattr(study, key):
                resolved[key] = located(value)
        if study.voice and study.voice != "default":
            resolved["voice"] = str((folder / Path(study.voice).expanduser()).resolve())
        if taken := study.options.keys() & {"name", "device", "dtype", "voice", "voice_text"}:
            raise UserError(f"{min(taken)} is a setting of its own. Move it above the options table.")
        return study.model_copy(update=resolved)

    @classmethod
    def read(cls, path: Path, **overrides: Any) -> Self:
        settings = read_settings(path)
        if "model" in overrides:
            settings.setdefault("model", overrides["model"])
        return cls.of(settings, path.parent).updated(**overrides)

    def updated(self, **overrides: Any) -> Self:
        renamed = {"name": None} if "model" in overrides else {}
        return self.of(self.model_dump() | renamed | overrides)


QUICK = {
    "seeds": [0],
    "families": [REPEATED, CONTROL],
    "q_cells": "headline",
}
