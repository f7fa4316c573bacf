"""Piper voices through onnxruntime, with phonemes from the system's espeak-ng."""

import json
import shutil
import subprocess
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from jaxtyping import Float, Int
from scipy.signal import resample_poly

from mechinterp.errors import UserError

SAMPLE_RATE = 16_000
_VOICES = "rhasspy/piper-voices"
_HOP = 256  # samples per unit of Piper's durations


class PiperVoice:
    """One voice of rhasspy/piper-voices, such as "en_US-ljspeech-medium"."""

    def __init__(self, name: str, seed: int = 0) -> None:
        try:
            import onnx
            import onnxruntime
        except ImportError:
            raise UserError('Piper voices need an extra: pip install ".[piper]"') from None
        if shutil.which("espeak-ng") is None:
            raise UserError("Piper voices need espeak-ng. On Debian: apt install espeak-ng")
        if name.count("-") != 2:
            raise UserError(f"A Piper voice is named like en_US-john-medium, not {name!r}.")
        self.name = name
        locale, speaker, quality = name.split("-")
        stem = f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{name}.onnx"
        try:
            graph, config = (Path(hf_hub_download(_VOICES, f)).read_bytes() for f in (stem, f"{stem}.json"))
        except OSError as error:
            raise UserError(f"Cannot download the Piper voice {name!r} from {_VOICES}.") from error
        self.config, model = json.loads(config), onnx.load_from_string(graph)
        # The graph's one Ceil node holds the duration of each phoneme.
        (durations,) = (node.output[0] for node in model.graph.node if node.op_type == "Ceil")
        model.graph.output.append(onnx.ValueInfoProto(name=durations))
        onnxruntime.set_seed(seed)
        self._session = onnxruntime.InferenceSession(model.SerializeToString())

    def phonemes(self, text: str) -> str:
        command = ["espeak-ng", "-q", "--ipa", "-v", self.config["espeak"]["voice"], "--stdin"]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)
        return unicodedata.normalize("NFD", " ".join(result.stdout.split()))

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
        symbols = ["^", "_", *(symbol for phoneme in phonemes for symbol in (phoneme, "_")), "$"]
        ids = [self.config["phoneme_id_map"][symbol][0] for symbol in symbols]
        noise = self.config["inference"]
        audio, durations = self._session.run(
            None,
            {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                "scales": np.array([noise["noise_scale"], length_scale, noise["noise_w"]], np.float32),
            },
        )
        rate = self.config["audio"]["sample_rate"]
        ends = np.cumsum(durations.ravel())[2:-1:2] * _HOP * SAMPLE_RATE / rate
        return resample_poly(audio.ravel(), SAMPLE_RATE, rate), ends.astype(int)
