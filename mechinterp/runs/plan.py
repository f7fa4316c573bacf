"""What study.json records: a study resolved against its model. On disk, its paths start from the run."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mechinterp.errors import UserError
from mechinterp.runs.settings import PATHS, Study
from mechinterp.sampling import Sampling
from mechinterp.stimuli import Item
from mechinterp.store import places
from mechinterp.store.run_folder import FRAMES, RunFolder

_BINDING = {
    "text": "text",
    "target": "target",
    "max_frames": "budget in frames",
    "oracle_s": "oracle duration",
}


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Checkpoint(Record):
    architecture: str
    revision: str
    dtype: str
    device: str
    frame_rate: float | None  # None for a model that writes text
    blocks: int  # 0 for one that only synthesises


class Layers(Record):
    layers: list[int] = []
    attention_layers: list[int] = []


class Listener(Record):
    revision: str
    records: str  # the folder of what it has heard


@dataclass(frozen=True)
class PlannedItem(Item):
    max_frames: int | None = None
    oracle_s: float | None = None

    @property
    def item(self) -> Item:
        return Item(*(getattr(self, field.name) for field in fields(Item)))


class Plan(Record):
    settings: Study
    frozen: dict[str, dict[str, Any]]  # what experiments fixed before they saw any result
    model: Checkpoint
    sampling: dict[str, Any]
    capture: Layers
    versions: dict[str, int | str]
    selected: list[str]
    past_limit: dict[str, str]  # why each item that is left out is too long
    items: dict[str, PlannedItem]  # with those of earlier settings, whose takes stay on disk
    deaf_to: list[str] = []
    judges: dict[str, Listener] = {}
    places: dict[str, str] = {}  # for each path as stored, its token in the user's cache

    def _with_paths(self, changed: Callable[[str], str]) -> Self:
        study = self.settings
        paths = {name: changed(path) for name in ("model", "voice", *PATHS) if (path := getattr(study, name))}
        others = {
            "name": places.label(str(study.name)),
            "other_judges": list(map(changed, study.other_judges)),
        }
        judges = {changed(name): listener for name, listener in self.judges.items()}
        return self.but(settings=study.model_copy(update=paths | others), judges=judges)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        try:
            stored = cls.model_validate(folder.read_study())
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"{folder.study_path} is damaged, at {where}.") from None
        tokens = stored.places
        return stored._with_paths(
            lambda way: places.found(way, tokens[way], folder.path) if way in tokens else way
        )

    def write(self, folder: RunFolder) -> None:
        tokens: dict[str, str] = {}
        read = {places.found(way, token, folder.path): way for way, token in self.places.items()}

        def way_to(source: str) -> str:
            if source in read and places.is_absent(source):  # what is known of it must outlast this machine
                tokens[way := read[source]] = self.places[read[source]]
            elif (way := places.way_to(source, folder.path)) != source:
                token = places.remember(source)
                if tokens.setdefault(way, token) != token:  # two distant files of one name
                    tokens[way := way.replace(".../", f".../{token}/")] = token
            return way

        folder.write_study(self._with_paths(way_to).but(places=tokens).model_dump(mode="json"))

    def require_same(self, old: Self, folder: RunFolder) -> None:
        """Refuse any change that would make new takes or states unlike those already in the folder."""
        sampled = Sampling().model_dump() | old.sampling  # a setting that an earlier version lacked was off
        pairs = [
            ("checkpoint revision", old.model.revision, self.model.revision),
            ("precision", old.model.dtype, self.model.dtype),
            ("method", old.settings.method, self.settings.method),
            *((name, sampled.get(name), value) for name, value in self.sampling.items()),
        ]
        if old.model.revision != self.model.revision:
            pairs.insert(0, ("model", old.settings.name, self.settings.name))
        if folder.states_files():
            pairs += [(name, getattr(old.capture, name), value) for name, value in self.capture]
        for item_id in (item_id for item_id in self.items if item_id in old.items):
            was, now = old.items[item_id], self.items[item_id]
            pairs += [
                (f"the {what} of {item_id}", getattr(was, x), getattr(now, x)) for x, what in _BINDING.items()
            ]
        if changed := [f"{name} was {was!r} and is now {now!r}" for name, was, now in pairs if was != now]:
            more = f" (and {len(changed) - 3} more)" if len(changed) > 3 else ""
            raise UserError(
                f"Cannot resume {folder.path}: {'; '.join(changed[:3])}{more}. Choose another --out."
            )

    def continuing(self, folder: RunFolder) -> Self:
        """With what the folder's finished work rests on. A folder without takes binds nothing."""
        if not folder.study_path.exists():
            return self
        old = self.read(folder)
        if not folder.record_files(FRAMES) and old.frozen.keys() <= self.frozen.keys():
            return self
        self.require_same(old, folder)
        return self.but(
            items=old.items | self.items, judges=old.judges | self.judges, frozen=self.frozen | old.frozen
        )
