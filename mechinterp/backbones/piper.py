"""Piper as a model. Each item is one utterance: Piper itself speaks sentence by sentence, which
would hide a repeated sentence from the network."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import regex
import torch
from jaxtyping import Float

from mechinterp.backbones.piper_voice import HOP, PiperVoice
from mechinterp.backbones.protocol import Line, Synthesiser
from mechinterp.errors import UserError
from mechinterp.sampling import Pace

_CLAUSE = regex.compile(r"(.*?)([,.;:!?]+(?=\s|$)|$)\s*", regex.DOTALL)
_NOISE_POOL = 1_048_573  # values, used in a ring; a prime, so that no two channels line up


class _SeededVoice(PiperVoice):
    """The graph's own noise depends on every call before. Here it is an input instead."""

    def prepare(self, model: Any) -> None:
        self.pools: list[str] = []
        graph, nodes = model.graph, []
        for name, value in {"zero": 0, "one": 1, "ring": _NOISE_POOL}.items():
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.int64), f"noise/{name}"))
        for node in graph.node:
            if node.op_type != "RandomNormalLike":
                nodes.append(node)
                continue
            self.pools.append(pool := f"noise/{len(self.pools)}")
            graph.input.append(
                onnx.helper.make_tensor_value_info(pool, onnx.TensorProto.FLOAT, [_NOISE_POOL])
            )
            steps = [
                ("Shape", node.input, f"{pool}/shape"),
                ("Size", node.input, f"{pool}/size"),
                ("Range", ["noise/zero", f"{pool}/size", "noise/one"], f"{pool}/places"),
                ("Mod", [f"{pool}/places", "noise/ring"], f"{pool}/wrapped"),
                ("Gather", [pool, f"{pool}/wrapped"], f"{pool}/flat"),
                ("Reshape", [f"{pool}/flat", f"{pool}/shape"], node.output[0]),
            ]
            nodes += [onnx.helper.make_node(kind, inputs, [output]) for kind, inputs, output in steps]
        graph.ClearField("node")
        graph.node.extend(nodes)


class PiperSynthesiser(Synthesiser):
    """`source` is a voice's name in rhasspy/piper-voices, or its .onnx file. It runs on the CPU."""

    architecture, device, dtype = "vits", torch.device("cpu"), torch.float32

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype, speaker: int = 0) -> None:
        self._voice = _SeededVoice(source, speaker=speaker)
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in self._voice.files))
        self.revision = f"sha256:{digest.hexdigest()[:16]}"
        self.sample_rate = self._voice.config["audio"]["sample_rate"]
        self.frame_rate = self.sample_rate / HOP

    @property
    def sampling(self) -> Pace:
        shipped = self._voice.config["inference"]
        return Pace(
            noise=shipped["noise_scale"], duration_noise=shipped["noise_w"], rate=1 / shipped["length_scale"]
        )

    def phonemes(self, text: str) -> str:
        """espeak-ng drops punctuation, so each clause goes alone and gets its mark back."""
        clauses = [
            (self._voice.phonemes(words), marks[:1])
            for words, marks in _CLAUSE.findall(text)
            if words.strip()
        ]
        if not any(sounds for sounds, _ in clauses):
            raise UserError(f"There is nothing to say in {text[:60]!r}.")
        return " ".join(sounds + mark for sounds, mark in clauses)

    def speak(
        self, lines: Sequence[Line], sampling: Pace, batch_size: int | None = None
    ) -> Iterator[dict[int, Float[np.ndarray, " sample"]]]:
        for place, line in enumerate(lines):
            rng = np.random.default_rng(line.noise_seed)
            noise = {pool: rng.standard_normal(_NOISE_POOL, np.float32) for pool in self._voice.pools}
            scales = sampling.noise, 1 / sampling.rate, sampling.duration_noise
            yield {place: self._voice.run(self.phonemes(line.text), scales, noise)[0]}
