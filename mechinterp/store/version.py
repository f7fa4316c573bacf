"""The format version of run folders and states files."""

from pathlib import Path

from mechinterp.errors import UserError

FORMAT_VERSION = 1


def require_readable(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this mechinterp reads up to "
            f"{FORMAT_VERSION}. Upgrade mechinterp."
        )
