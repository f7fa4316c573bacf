"""Weights that are not in transformers' layout: read safely, and loaded whole or not at all."""

import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from mechinterp.errors import UserError

Module = TypeVar("Module", bound=nn.Module)


def read_weights(path: Path) -> dict[str, Any]:
    """A safetensors file, or a torch file that holds tensors and plain values alone."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is damaged, or holds code as well as weights. It was not run.") from error
    except (SafetensorError, RuntimeError, EOFError) as error:
        raise UserError(f"{path} is damaged or is not a file of weights.") from error


def read_safetensors(folder: Path) -> dict[str, Tensor]:
    """A folder's model.safetensors, or its shards."""
    if not (paths := sorted(folder.glob("model*.safetensors"))):
        raise UserError(f"Cannot load {str(folder)!r}: it has no model.safetensors.")
    return {key: value for path in paths for key, value in read_weights(path).items()}


def under(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def renamed(weights: Mapping[str, Tensor], rules: Mapping[str, str | None]) -> dict[str, Tensor]:
    """Apply each regular expression to each key in turn. A key that matches a rule of None is dropped."""
    result = dict(weights)
    for pattern, new in rules.items():
        if new is None:
            result = {key: value for key, value in result.items() if not re.search(pattern, key)}
        else:
            result = {re.sub(pattern, new, key): value for key, value in result.items()}
    return result


def require_whole(
    source: str, kind: str, missing: Iterable[str], unexpected: Iterable[str], misshapen: Iterable[str]
) -> None:
    for fault, keys in {
        "lacks": missing,
        "has unexpected": unexpected,
        "has wrongly shaped": misshapen,
    }.items():
        if names := sorted(keys):
            raise UserError(
                f"{source!r} is not a whole {kind} checkpoint: it {fault} weights "
                f"({len(names)}, such as {names[0]})."
            )


def filled(
    build: Callable[[], Module],
    weights: Mapping[str, Tensor],
    source: str,
    dtype: torch.dtype = torch.float32,
) -> Module:
    """A module for inference, holding exactly these weights. Its computed buffers keep their precision."""
    with no_init_weights():
        module = build()
    own = module.state_dict()
    misshapen = (key for key in own.keys() & weights.keys() if own[key].shape != weights[key].shape)
    require_whole(
        source, type(module).__name__, own.keys() - weights.keys(), weights.keys() - own.keys(), misshapen
    )
    cast = {key: value.to(dtype) if value.is_floating_point() else value for key, value in weights.items()}
    module.load_state_dict(cast, assign=True)
    return module.eval().requires_grad_(False)
