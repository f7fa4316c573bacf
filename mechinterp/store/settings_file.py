"""TOML files of settings."""

import tomllib
from pathlib import Path
from typing import Any

from mechinterp.errors import UserError
from mechinterp.store.tables import read_text


def plain_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Keys in lower case and with underscores, in inner tables too."""
    plain: dict[str, Any] = {}
    for key, value in settings.items():
        if (name := key.lower().replace("-", "_").replace(" ", "_")) in plain:
            raise UserError(f"The setting {name!r} is given twice.")
        plain[name] = plain_keys(value) if isinstance(value, dict) else value
    return plain


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return plain_keys(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
