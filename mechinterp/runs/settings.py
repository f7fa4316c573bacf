"""The study file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator
from pydantic_core.core_schema import ValidationInfo

from mechinterp.errors import UserError, unknown, validated
from mechinterp.method import method_of
from mechinterp.runs.conditions import Condition, as_written, is_from_python, name_of, parsed
from mechinterp.runs.experiment import BUILT_IN, experiments
from mechinterp.sampling import KINDS
from mechinterp.stimuli import CONTROL, CUSTOM, FAMILIES, REPEATED, set_names
from mechinterp.store.places import label
from mechinterp.store.settings_file import plain_keys, read_settings

QUICK = {
    "model": "demo",
    "seeds": [0],
    "families": [REPEATED, CONTROL],
    "q_cells": "headline",
    "conditions": ["repair=treadmill"],
}
PATHS = ("stimuli", "audit", "judge", "likelihood_model")  # with model, voice and other_judges
Whole = Annotated[int, Field(strict=True)]


def _check_sampling(changes: Any) -> None:
    """Each setting must suit some kind of model. Whether it suits this one is known once that has loaded."""
    kinds = {name: kind for kind in KINDS for name in kind.model_fields}
    for name, value in changes.items():
        if name not in kinds:
            raise unknown("setting", name, kinds)
        kinds[name]().updated(**{name: value})


def default_analyses() -> list[str]:
    return [name for name, experiment in experiments().items() if experiment.default]


class Study(BaseModel):
    """docs/study-file.md describes each setting. The extra ones are the experiments' own tables."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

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
    analyses: list[str] = Field(default_factory=default_analyses)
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
    device: str | None = None
    dtype: str | None = None
    batch_size: int | None = Field(None, ge=1)
    fast_paths: bool = True
    _given: dict[str, Condition] = PrivateAttr(
        default_factory=dict
    )  # from Python, as `conditions` writes them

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
            values = [
                v.strip().lower() if isinstance(v, str) and not is_from_python(v) else v for v in values
            ]
        return [value for i, value in enumerate(values[:2000]) if value not in values[:i]]

    def table(self, name: str) -> Any:
        """An experiment's own settings."""
        kind: Any = experiments([name])[name].settings
        return kind(**getattr(self, name, {}))

    def condition(self, written: str) -> Condition | None:
        """None for one that an earlier Python call gave."""
        return self._given.get(written) if is_from_python(written) else parsed(written)

    def _check_names(self) -> None:
        """Not on reading a run, which must open without the packages that it was made with."""
        choices = {"sets": [*set_names(), CUSTOM], "families": FAMILIES, "analyses": experiments()}
        for field, known in choices.items():
            for name in (name for name in getattr(self, field) or () if name not in known):
                raise unknown(f"name in {field}:", name, known)
        for changes in (self.sampling, *(x.sampling for x in map(self.condition, self.conditions) if x)):
            _check_sampling(changes)
        if len({name_of(written).lower() for written in self.conditions}) < len(self.conditions):
            raise UserError("Two conditions have the same name.")
        if taken := self.options.keys() & {"name", "device", "dtype", "voice", "voice_text"}:
            raise UserError(f"{min(taken)} is a setting of its own. Move it above the options table.")

    @classmethod
    def of(cls, settings: dict[str, Any], folder: Path = Path()) -> Self:
        """Check settings, and make their paths absolute so that a run resumes from anywhere."""
        settings, given = plain_keys(settings), {}
        if isinstance(listed := settings.get("conditions"), list | tuple | Condition):
            listed = [listed] if isinstance(listed, Condition) else listed
            settings["conditions"] = [as_written(x) if isinstance(x, Condition) else x for x in listed]
            given = {
                w: x for w, x in zip(settings["conditions"], listed, strict=True) if isinstance(x, Condition)
            }
        kinds = {name: x.settings for name, x in experiments().items() if x.settings}
        for key in settings.keys() - cls.model_fields.keys() - kinds.keys():
            raise unknown("setting", key, [*cls.model_fields, *kinds])
        # Not those of other packages that the study does not use: it must resume without them.
        used = [*settings, *validated(cls, settings).analyses, *BUILT_IN]
        tables = {x: validated(kind, settings.get(x, {}), x) for x, kind in kinds.items() if x in used}
        study = validated(
            cls, settings | {name: table.model_dump(mode="json") for name, table in tables.items()}
        )

        def located(source: str) -> str:
            path = folder / Path(source).expanduser()
            return str(path.resolve()) if source.startswith((".", "~")) or path.exists() else source

        family, colon, source = study.model.partition(":")
        resolved: dict[str, Any] = {key: located(value) for key in PATHS if (value := getattr(study, key))}
        if study.voice and study.voice != "default":
            resolved["voice"] = str((folder / Path(study.voice).expanduser()).resolve())
        study = study.model_copy(
            update=resolved
            | {
                "name": label(study.name or study.model),
                "model": f"{family}:{located(source)}" if colon and source else study.model,
                "method": method_of(study.method.lower()).name,
                "conditions": list(filter(None, study.conditions)),
                "other_judges": [located(judge) for judge in study.other_judges],
            }
        )
        study._given = given
        study._check_names()
        return study

    @classmethod
    def read(cls, path: Path, **overrides: Any) -> Self:
        settings = read_settings(path)
        if "model" in overrides:
            settings.setdefault("model", overrides["model"])
        return cls.of(settings, path.parent).updated(**overrides)

    def updated(self, **overrides: Any) -> Self:
        renamed = {"name": None} if "model" in overrides else {}
        gone = (self.model_extra or {}).keys() - experiments().keys()  # with their packages
        study = self.of(self.model_dump(exclude=gone) | renamed | overrides)
        study._given |= self._given
        return study
