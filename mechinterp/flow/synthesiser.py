"""The shared part of flow-matching families."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float

from mechinterp.backbones.protocol import Line, Synthesiser
from mechinterp.backbones.voice import Voice
from mechinterp.flow.model import MAX_FRAMES, AudioPrompt, FlowModel
from mechinterp.flow.sampler import Utterance
from mechinterp.sampling import Euler


class FlowSynthesiser(Synthesiser):
    takes_duration = True

    def __init__(self, flow: FlowModel) -> None:
        self.flow, self.sample_rate, self.frame_rate = flow, flow.features.sample_rate, flow.frame_rate
        self.blocks = flow.network.calls  # where hooks attach
        self.audio_prompt: AudioPrompt | None = None

    @property
    def device(self) -> torch.device:
        return self.flow.network.noisy.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.flow.network.noisy.weight.dtype

    @property
    def sampling(self) -> Euler:
        return Euler()

    def clone(self, voice: Voice) -> None:
        self.audio_prompt = self.flow.audio_prompt(voice.at(self.sample_rate), voice.text)

    def _utterance(self, line: Line) -> Utterance:
        frames = None if line.seconds is None else round(line.seconds * self.flow.frame_rate)
        return self.flow.utterance(line.text, self.audio_prompt, frames, line.noise_seed)

    def too_long(self, text: str) -> str | None:
        frames = self._utterance(Line(text, 0)).frames
        return f"{frames} frames, and the limit is {MAX_FRAMES}" if frames > MAX_FRAMES else None

    def free_seconds(self, text: str) -> float:
        return self.flow.free_frames(text, self.audio_prompt) / self.flow.frame_rate

    def speak(
        self, lines: Sequence[Line], sampling: Euler, batch_size: int | None = None
    ) -> Iterator[dict[int, Float[np.ndarray, " sample"]]]:
        for batch in self.flow.generate([self._utterance(line) for line in lines], sampling, batch_size):
            yield {place: self.flow.voiced(features, self.audio_prompt) for place, features in batch.items()}
