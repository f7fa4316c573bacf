"""Folders as other systems leave them: with hidden files of their own, and with accents decomposed."""

import unicodedata
from pathlib import Path

_LITTER = (".ds_store", "thumbs.db", "desktop.ini", "__macosx")


def is_litter(path: Path) -> bool:
    return path.name.lower() in _LITTER or path.name.startswith("._")


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    return sorted(p for p in folder.glob(pattern) if not p.name.startswith(".") and not is_litter(p))


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def as_stored(path: Path) -> Path:
    """The file of this name, whether its accents are composed or not."""
    spellings = (path.with_name(unicodedata.normalize(form, path.name)) for form in ("NFC", "NFD"))
    return path if path.name.isascii() or path.exists() else next((p for p in spellings if p.exists()), path)
