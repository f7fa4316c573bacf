"""Loading transformers checkpoints strictly, and naming exactly which one was loaded."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from safetensors import SafetensorError
from transformers.utils import cached_file, logging

from mechinterp.checkpoints.weights import require_whole
from mechinterp.errors import UserError

_TRANSFORMERS_FILES = ("*.json", "*.jinja", "*.safetensors", "pytorch_model*.bin")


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
def _offline_without_a_network(source: str) -> Iterator[None]:
    """Or the Hub's client retries each optional file that a downloaded checkpoint lacks, for minutes."""
    was_offline = constants.HF_HUB_OFFLINE
    try:
        if not Path(source).is_dir() and _is_on_disk(source):
            get_hf_file_metadata(hf_hub_url(source, "config.json"))
    except HfHubHTTPError:
        pass  # it answered
    except Exception:  # of whichever HTTP library it uses
        constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def loading(source: str) -> Iterator[None]:
    """Turn transformers' failures to read `source` into one clear line."""
    try:
        with quiet(progress_bars=not _is_on_disk(source)), _offline_without_a_network(source):
            yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        if any(isinstance(link, GatedRepoError) for link in (error, error.__cause__)):
            cause = (
                f"it is gated. Accept its terms at https://huggingface.co/{source}, then run: hf auth login"
            )
        elif not _is_on_disk(source) and not Path(source).is_dir():
            cause = f"it is not a folder here, and the Hugging Face Hub did not supply it ({cause})"
        raise UserError(f"Cannot load {source!r}: {cause}") from error


def _is_on_disk(source: str) -> bool:
    try:
        return cached_file(source, "config.json", local_files_only=True) is not None
    except (OSError, ValueError):
        return False


def checkpoint_file(source: str, name: str) -> Path:
    """One file of a checkpoint folder, or of a Hub repository, downloaded if need be."""
    if Path(source).is_dir():
        if not (path := Path(source) / name).is_file():
            raise UserError(f"Cannot load {source!r}: it has no {name}.")
        return path
    with loading(source):
        return Path(hf_hub_download(source, name))


def checkpoint_folder(source: str, patterns: Sequence[str]) -> Path:
    """The folder itself, or a download of the Hub repository's files that match."""
    if Path(source).is_dir():
        return Path(source)
    with loading(source):
        return Path(snapshot_download(source, allow_patterns=list(patterns)))


def read_config(path: Path) -> dict[str, Any]:
    try:
        return json.loads(checkpoint_file(str(path.parent), path.name).read_bytes())
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is damaged ({error}).") from error


@contextmanager
def expecting(source: str, kind: str) -> Iterator[None]:
    """While reading a family's own layout, a missing key means another kind of checkpoint."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{source!r} is not a {kind} checkpoint: it has no {error.args[0]}.") from error


def require_model_type(source: str, model_type: str, kind: str) -> None:
    if (found := read_config(checkpoint_file(source, "config.json")).get("model_type")) != model_type:
        raise UserError(f"{source!r} is not a {kind} checkpoint: its config says {found}.")


def load_strictly(
    model_class: Any,
    source: str,
    device: torch.device,
    dtype: torch.dtype,
    unused: tuple[str, ...] = (),
    config: Any = None,
    weights: dict[str, torch.Tensor] | None = None,
) -> Any:
    """Load a model for inference. A weight missing or left over is fatal, unless in `unused`.

    With `config` and `weights`, nothing is read, and `source` only names them.
    """
    with loading(source):
        model, info = model_class.from_pretrained(
            None if weights else source,
            config=config,
            state_dict=weights,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
            trust_remote_code=False,
        )
    faults = info["missing_keys"], info["unexpected_keys"], [entry[0] for entry in info["mismatched_keys"]]
    require_whole(
        source, type(model).__name__, *([k for k in keys if not k.endswith(unused)] for keys in faults)
    )
    return model.to(device).eval().requires_grad_(False)


def digest_of(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:16]}"


def revision_of(source: str, patterns: Sequence[str] = _TRANSFORMERS_FILES) -> str:
    """The Hub commit of a downloaded checkpoint, or a digest of the files of a folder that match."""
    if Path(source).is_dir():
        return digest_of(
            path for pattern in patterns for path in sorted(Path(source).glob(pattern)) if path.name[0] != "."
        )
    known = "config.json" if "*" in patterns[0] else patterns[0]
    return Path(str(cached_file(source, known, local_files_only=True))).parent.name
