"""Things that are known by name: our own, and those that other packages add through an entry point."""

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

from mechinterp.errors import UserError


@cache
def _outside(group: str) -> dict[str, str]:
    from importlib.metadata import entry_points  # here, so that --help need not load it

    return {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points(group=f"mechinterp.{group}")}


def registry(group: str, own: Mapping[str, Any]) -> dict[str, Any]:
    """Ours first, and never replaced. Each of the others is an import string, so nothing loads yet."""
    return {**own, **{name: path for name, path in _outside(group).items() if name not in own}}


def imported(name: str, path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UserError(f"{name!r} is registered as {path}, which does not load: {error}.") from error
