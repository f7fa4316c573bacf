"""Speech tokens to sound, by the flow and HiFT networks of the user's CosyVoice checkout."""

import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.accel.linear import fast_linear
from mechinterp.backbones import needs
from mechinterp.backbones.cosyvoice.recipe import Recipe
from mechinterp.backbones.cosyvoice.reference import Reference
from mechinterp.checkpoints.loading import checkpoint_file
from mechinterp.checkpoints.weights import filled, read_weights, renamed
from mechinterp.device import seeded
from mechinterp.errors import UserError

_OLDER_NAMES: dict[str, str | None] = {
    r"^generator\.": "",
    r"\.weight_g$": ".parametrizations.weight.original0",
    r"\.weight_v$": ".parametrizations.weight.original1",
}


@contextmanager
def _globals_kept() -> Iterator[None]:
    """Upstream's imports turn on debug logging, and building its flow reseeds every generator."""
    python, numpy, logger = random.getstate(), np.random.get_state(), logging.getLogger()
    level, handlers = logger.level, list(logger.handlers)
    try:
        yield
    except (ImportError, OSError) as error:
        raise UserError(
            f"The CosyVoice checkout does not import: {error}. {needs.COSYVOICE.command} adds what it needs."
        ) from error
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        logger.setLevel(level)
        logger.handlers = handlers


class Vocoder:
    def __init__(self, folder: Path, recipe: Recipe, device: torch.device) -> None:
        needs.require("CosyVoice2's audio", (needs.COSYVOICE, needs.COSYVOICE_CHECKOUT))
        checkout = Path(os.environ[needs.CHECKOUT_VARIABLE]).resolve()
        sys.path += [
            str(path) for path in (checkout, checkout / "third_party/Matcha-TTS") if str(path) not in sys.path
        ]
        flow, hift = (read_weights(checkpoint_file(str(folder), name)) for name in ("flow.pt", "hift.pt"))
        with seeded(0, device), _globals_kept():
            self._flow = filled(lambda: recipe.get("flow"), flow, str(folder)).to(device)
            self._hift = filled(lambda: recipe.get("hift"), renamed(hift, _OLDER_NAMES), str(folder)).to(
                device
            )

    def __call__(self, tokens: Int[Tensor, " frame"], reference: Reference) -> Float[Tensor, " sample"]:
        """The flow leaves the reference's frames out of what it returns."""
        device = tokens.device
        inputs = {
            "token": tokens.int(),
            "prompt_token": reference.tokens.int(),
            "prompt_feat": reference.mels,
        }
        arguments = {name: value[None].to(device) for name, value in inputs.items()}
        arguments |= {
            f"{name}_len": torch.tensor([len(value)], device=device).int() for name, value in inputs.items()
        }
        # HiFT draws noise; a fixed seed makes the audio a function of the tokens alone.
        with seeded(0, device), fast_linear(self._flow):
            mels, _ = self._flow.inference(
                **arguments, embedding=reference.speaker.to(device), streaming=False, finalize=True
            )
            return self._hift.inference(speech_feat=mels)[0].ravel()
