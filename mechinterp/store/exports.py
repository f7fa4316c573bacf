"""Exported files, in a folder that may hold the user's own."""

import json
from collections.abc import Mapping
from pathlib import Path

from mechinterp.errors import UserError
from mechinterp.store.run_folder import RunFolder, read_json

_LIST = ".mechinterp-exports.json"


def write_exports(out: Path, files: Mapping[str, bytes]) -> list[Path]:
    """A file is replaced only if an earlier export wrote it."""
    ours = (
        set(read_json(out / _LIST, "Delete it, with the exported files."))
        if (out / _LIST).exists()
        else set()
    )
    for name in files:
        if name not in ours and (out / name).exists():
            raise UserError(f"Will not overwrite {out / name}, which no export wrote. Choose another --out.")
    folder = RunFolder(out)
    folder.write_file(_LIST, json.dumps(sorted(ours | files.keys())).encode())
    for name, content in files.items():
        folder.write_file(name, content)
    return [out / name for name in files]
