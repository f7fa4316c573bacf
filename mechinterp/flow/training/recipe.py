"""The training file: a model, how to train it, and on what."""

from pathlib import Path
from typing import Any, Self

from mechinterp.errors import unknown, validated
from mechinterp.flow.settings import Architecture, Training
from mechinterp.sampling import Settings
from mechinterp.store.settings_file import read_settings

BUNDLED = Path(__file__).parent / "recipes"
GENERATED = "demo-words"  # as `data`: speech that is made on the spot


class Recipe(Settings):
    data: str | None = None
    model: Architecture = Architecture()
    training: Training = Training()

    @classmethod
    def read(cls, source: str | Path, **overrides: Any) -> Self:
        """From a file, or the name of a bundled one. A keyword replaces the setting of that name."""
        bundled = {path.stem: path for path in BUNDLED.glob("*.toml")}
        if not Path(source).suffix and not Path(source).is_file() and str(source) not in bundled:
            raise unknown("recipe", str(source), bundled)
        path = bundled.get(str(source), Path(source))
        settings = read_settings(path)
        if isinstance(data := settings.get("data"), str) and data != GENERATED:
            settings["data"] = str((path.parent / Path(data).expanduser()).resolve())
        for name, value in overrides.items():
            if name == "data":
                settings[name] = value if value == GENERATED else str(Path(value).resolve())
            else:
                table = "model" if name in Architecture.model_fields else "training"
                if isinstance(given := settings.get(table, {}), dict):  # if not, that is reported below
                    settings[table] = given | {name: value}
        return validated(cls, settings)
