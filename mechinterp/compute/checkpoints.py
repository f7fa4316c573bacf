"""Loading transformers checkpoints strictly, and naming exactly which one was loaded."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils import cached_file, logging

from mechinterp.errors import UserError


@contextmanager
def quiet(progress_bars: bool = False) -> Iterator[None]:
    """Hold back transformers' advice, and its progress bars unless they are wanted."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not progress_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def loading(source: str) -> Iterator[None]:
    """Turn transformers' failures to read `source` into one clear line."""
    try:
        with quiet(progress_bars=not _is_on_disk(source)):
            yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        if not _is_on_disk(source) and not Path(source).is_dir():
            cause = f"it is not a folder here, and the Hugging Face Hub did not supply it ({cause})"
        raise UserError(f"Cannot load {source!r}: {cause}") from error


def _is_on_disk(source: str) -> bool:
    try:
        return cached_file(source, "config.json", local_files_only=True) is not None
    except (OSError, ValueError):
        return False


def load_strictly(
    model_class: Any,
    source: str,
    device: torch.device,
    dtype: torch.dtype,
    unused: tuple[str, ...] = (),
) -> Any:
    """Load a model for inference. A weight missing or left over is fatal, unless in `unused`."""
    with loading(source):
        model, info = model_class.from_pretrained(
            source,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
            trust_remote_code=False,
        )
    faults = {
        "lacks": info["missing_keys"],
        "has unexpected": info["unexpected_keys"],
        "has wrongly shaped": [entry[0] for entry in info["mismatched_keys"]],
    }
    for fault, keys in faults.items():
        if names := sorted(key for key in keys if not key.endswith(unused)):
            raise UserError(
                f"{source!r} is not a whole {type(model).__name__} checkpoint: it {fault} "
                f"weights ({len(names)}, such as {names[0]})."
            )
    return model.to(device).eval().requires_grad_(False)


def revision_of(source: str) -> str:
    """The Hub commit of a downloaded checkpoint, or a digest of a folder's contents."""
    folder = Path(source)
    if not folder.is_dir():
        return Path(str(cached_file(source, "config.json", local_files_only=True))).parent.name
    digest = hashlib.sha256()
    for pattern in ("*.json", "*.jinja", "*.safetensors", "pytorch_model*.bin"):
        for path in sorted(folder.glob(pattern)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:16]}"
