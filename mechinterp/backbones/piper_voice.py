"""Piper voices through onnxruntime, with phonemes from the system's espeak-ng."""

import re
import subprocess
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.signal import resample_poly

from mechinterp.backbones import needs
from mechinterp.checkpoints.loading import checkpoint_file, expecting, read_config
from mechinterp.checkpoints.onnx import session_of
from mechinterp.errors import UserError

SAMPLE_RATE = 16_000
HOP = 256  # samples per unit of Piper's durations
_VOICES = "rhasspy/piper-voices"


def _files(name: str) -> tuple[Path, Path]:
    """The graph and its config."""
    if name.endswith(".onnx"):
        source, file = str(Path(name).resolve().parent), Path(name).name
    elif name.count("-") == 2 and "/" not in name:
        locale, speaker, quality = name.split("-")
        source, file = _VOICES, f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{name}.onnx"
    else:
        raise UserError(f"A Piper voice is an .onnx file, or is named like en_US-john-medium, not {name!r}.")
    return checkpoint_file(source, file), checkpoint_file(source, f"{file}.json")


@lru_cache(4096)
def _phonemes(text: str, language: str) -> str:
    command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
    # Between double brackets, espeak-ng would read the text as phoneme codes.
    result = subprocess.run(
        command, input=text.replace("[", " "), capture_output=True, encoding="utf-8", check=False
    )
    if result.returncode:
        raise UserError(f"espeak-ng cannot speak {language!r}: {result.stderr.strip()}")
    return unicodedata.normalize("NFD", " ".join(re.sub(r"\([a-z-]+\)", "", result.stdout).split()))


class PiperVoice:
    """One voice of rhasspy/piper-voices, such as "en_US-ljspeech-medium", or an .onnx file."""

    def __init__(self, name: str, seed: int = 0, speaker: int = 0) -> None:
        needs.require("A Piper voice", (needs.PIPER, needs.ESPEAK))
        import onnx
        import onnxruntime
        from google.protobuf.message import DecodeError

        self.name, self.files = name, _files(name)
        self.config = read_config(self.files[1])
        with expecting(name, "Piper"):
            speakers, self._language = self.config["num_speakers"], self.config["espeak"]["voice"]
        if not 0 <= speaker < speakers:
            raise UserError(f"{name} has speakers 0 to {speakers - 1}, not {speaker}.")
        self._speaker = {"sid": np.array([speaker], np.int64)} if speakers > 1 else {}
        try:
            model = onnx.load_from_string(self.files[0].read_bytes())
        except DecodeError as error:
            raise UserError(f"{self.files[0]} is damaged or is not an ONNX model.") from error
        self.prepare(model)
        onnxruntime.set_seed(seed)
        self._session = session_of(model.SerializeToString(), str(self.files[0]))

    def prepare(self, model: Any) -> None:
        """Change the graph before it is loaded. Its one Ceil node holds each phoneme's duration."""
        model.graph.output.add().name = next(
            node.output[0] for node in model.graph.node if node.op_type == "Ceil"
        )

    def phonemes(self, text: str) -> str:
        """Those of one clause, without the few that the voice has no symbol for."""
        return "".join(
            sound for sound in _phonemes(text, self._language) if sound in self.config["phoneme_id_map"]
        )

    def run(
        self, phonemes: str, scales: Sequence[float], more: dict[str, np.ndarray] | None = None
    ) -> list[Float[np.ndarray, " sample"]]:
        """The graph's outputs. `scales` are the noise, the length and the duration noise."""
        symbols = ["^", "_", *(symbol for phoneme in phonemes for symbol in (phoneme, "_")), "$"]
        ids = [self.config["phoneme_id_map"][symbol][0] for symbol in symbols]
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
        }
        return [output.ravel() for output in self._session.run(None, inputs | self._speaker | (more or {}))]

    def say(self, text: str) -> Float[np.ndarray, " sample"]:
        """One clause or one word, at 16 kHz."""
        return self._say(self.phonemes(text) + ".", 1.0)[0]

    def say_words(
        self, words: Sequence[str], separator: str = ", ", length_scale: float = 1.0
    ) -> list[Float[np.ndarray, " sample"]]:
        """Speak `words` as one list, and cut it into one 16 kHz clip a word."""
        pieces = [self.phonemes(word) + separator for word in words]
        pieces[-1] = pieces[-1].removesuffix(separator) + "."
        audio, ends = self._say("".join(pieces), length_scale)
        cuts = ends[np.cumsum([len(piece) for piece in pieces])[:-1] - 2]  # before each space
        return np.split(audio, cuts)

    def _say(
        self, phonemes: str, length_scale: float
    ) -> tuple[Float[np.ndarray, " sample"], Int[np.ndarray, " phoneme"]]:
        """The audio, and the sample at which each phoneme ends."""
        noise, rate = self.config["inference"], self.config["audio"]["sample_rate"]
        audio, durations = self.run(phonemes, (noise["noise_scale"], length_scale, noise["noise_w"]))
        ends = np.cumsum(durations)[2:-1:2] * HOP * SAMPLE_RATE / rate
        return resample_poly(audio, SAMPLE_RATE, rate), ends.astype(int)
