"""Exported files, in a folder that may hold the user's own."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from mechinterp.errors import UserError
from mechinterp.store.run_folder import RunFolder, read_json

_LIST = ".mechinterp-exports.json"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def write_exports(out: Path, files: Mapping[str, bytes], source: str) -> list[str]:
    """Only an earlier export's files are replaced, and only if nobody has edited them. None is removed.

    Returns the names of those that are left from another `source`.
    """
    folder = RunFolder(out)
    listed = read_json(out / _LIST, "Delete it, with the exported files.") if (out / _LIST).exists() else {}
    ours = {
        name: entry
        for name, entry in listed.items()
        if (out / name).is_file() and _hash(folder.file(name).read_bytes()) in entry["hashes"]
    }
    for name in files:
        if name not in ours and (out / name).exists():
            raise UserError(
                f"Will not overwrite {out / name}, which is not as an export left it. Choose another --out."
            )
    # The old hash stays listed, in case this is interrupted before the file is replaced.
    ours |= {
        name: {
            "source": source,
            "hashes": [_hash(content), *([_hash((out / name).read_bytes())] if name in ours else [])],
        }
        for name, content in files.items()
    }
    folder.write_file(_LIST, json.dumps(ours).encode())
    for name, content in files.items():
        folder.write_file(name, content)
    return [name for name, entry in ours.items() if entry["source"] != source]
