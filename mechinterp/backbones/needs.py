"""What a family needs beyond the core install, and how the user gets it."""

import os
import shutil
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from mechinterp.errors import UserError

CHECKOUT_VARIABLE = "COSYVOICE_CHECKOUT"


class Need(NamedTuple):
    what: str
    is_met: Callable[[], bool]
    command: str


def extra(name: str, *modules: str) -> Need:
    return Need(f"the {name} extra", lambda: all(map(find_spec, modules)), f'pip install ".[{name}]"')


PIPER = extra("piper", "onnx", "onnxruntime")
ESPEAK = Need("espeak-ng", lambda: shutil.which("espeak-ng") is not None, "apt install espeak-ng")
XTTS = extra("xtts", "TTS", "torchaudio", "six")
COSYVOICE = extra(
    "cosyvoice",
    "onnxruntime",
    "diffusers",
    "conformer",
    "lightning",
    "hydra",
    "gdown",
    "wget",
    "torchaudio",
    "librosa",
)
COSYVOICE_CHECKOUT = Need(
    "a checkout of CosyVoice with its submodule",
    lambda: all(
        CHECKOUT_VARIABLE in os.environ and Path(os.environ[CHECKOUT_VARIABLE], part).is_dir()
        for part in ("cosyvoice", "third_party/Matcha-TTS/matcha")
    ),
    "git clone --recursive https://github.com/FunAudioLLM/CosyVoice && export "
    f"{CHECKOUT_VARIABLE}=$PWD/CosyVoice",
)


def require(user: str, needs: Iterable[Need]) -> None:
    if missing := [need for need in needs if not need.is_met()]:
        wanted, commands = " and ".join(n.what for n in missing), " && ".join(n.command for n in missing)
        raise UserError(f"{user} needs {wanted}. In a clone of mechinterp, run: {commands}")
