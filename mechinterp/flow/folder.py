"""A flow model's folder. One file holds all that resuming needs, so it is never half of two updates."""

import io
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from mechinterp.checkpoints.weights import read_weights
from mechinterp.errors import UserError
from mechinterp.store import atomic
from mechinterp.store.run_folder import RunFolder


class FlowFolder(RunFolder):
    format, index, kind = "mechinterp-flow", "flow.json", "flow model"

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        torch.save(state, saved := io.BytesIO())  # torch would hide a full disk's error
        atomic.write_bytes(self.path / "checkpoint.pt", saved.getvalue())

    def read_checkpoint(self) -> dict[str, Any] | None:
        return read_weights(self.path / "checkpoint.pt") if self.has_checkpoint() else None

    def has_checkpoint(self) -> bool:
        return (self.path / "checkpoint.pt").exists()

    def write_weights(self, name: str, weights: dict[str, Tensor]) -> None:
        atomic.write_bytes(
            self.path / f"{name}.safetensors", save({k: v.contiguous() for k, v in weights.items()})
        )

    def has_weights(self, name: str) -> bool:
        return (self.path / f"{name}.safetensors").exists()

    def read_weights(self, name: str) -> dict[str, Tensor]:
        if not self.has_weights(name):
            raise UserError(f"{self.path} has no {name}.safetensors yet. Let flow train reach a checkpoint.")
        return read_weights(self.path / f"{name}.safetensors")
