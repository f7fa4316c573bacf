"""A flow model whole: text in, features out, in batches that fit the memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.accel.linear import fast_linear
from mechinterp.device import free_bytes, steady_attention
from mechinterp.errors import UserError
from mechinterp.flow.dit import DiT
from mechinterp.flow.features import Features, Mel
from mechinterp.flow.sampler import Utterance, sample
from mechinterp.flow.symbols import Symbols
from mechinterp.sampling import Euler

MAX_FRAMES = 8192  # as far as F5-TTS's text positions go
_SHORT_TEXT_BYTES, _SHORT_TEXT_SPEED = 10, 0.3
# Frames x width in one batch. On a CPU, more leaves the cache and gains nothing.
_BATCH_SIZE = {"cpu": 2**17, "cuda": 2**24}
_MAX_PADDING = 1.15
_PROMPT_RMS, _SHORTEST_PROMPT_S = 0.1, 0.3


@dataclass(frozen=True)
class AudioPrompt:
    features: Float[Tensor, "frame feature"]
    frames: int  # whole hops of audio; a centred transform gives one frame more
    text: str  # its transcript, ending in the space that sets it off from the text to say
    gain: float  # applied to the clip, and to be taken off the output


@dataclass
class FlowModel:
    network: DiT
    symbols: Symbols
    features: Features
    spell: Callable[[str], Sequence[str]]  # text to symbols
    frames_per_byte: float | None = None  # in the training speech

    @property
    def frame_rate(self) -> float:
        return self.features.sample_rate / self.features.hop

    def audio_prompt(self, audio: Float[Tensor, " sample"], text: str) -> AudioPrompt:
        """`audio` is at the features' sample rate. As in F5-TTS, a quiet clip is turned up for mel frames."""
        rms = float(audio.square().mean().sqrt())
        if not rms or len(audio) < _SHORTEST_PROMPT_S * self.features.sample_rate:
            raise UserError(
                f"The audio prompt for {text[:40]!r} is silent, or shorter than {_SHORTEST_PROMPT_S} s."
            )
        gain = max(1, _PROMPT_RMS / rms) if isinstance(self.features, Mel) else 1
        return AudioPrompt(
            self.features.encode(gain * audio), len(audio) // self.features.hop, text + " ", gain
        )

    def voiced(
        self, features: Float[Tensor, "frame feature"], prompt: AudioPrompt | None
    ) -> Float[np.ndarray, " sample"]:
        return self.features.decode(features).cpu().numpy() / (prompt.gain if prompt else 1)

    def free_frames(self, text: str, prompt: AudioPrompt | None) -> int:
        """F5-TTS's duration rule: as many frames a byte as the prompt has, or else the training speech."""
        size = len(text.encode())
        if prompt:
            speed = _SHORT_TEXT_SPEED if size < _SHORT_TEXT_BYTES else 1
            return int(prompt.frames / len(prompt.text.encode()) * size / speed)
        if self.frames_per_byte is None:
            raise UserError("This model needs a reference clip to set its pace.")
        return round(self.frames_per_byte * len("".join(self.spell(text)).encode()))

    def utterance(
        self, text: str, prompt: AudioPrompt | None, frames: int | None, noise_seed: int
    ) -> Utterance:
        """`frames` is the length of the new speech, by the duration rule if it is None."""
        known = prompt.features if prompt else torch.zeros(0, self.features.size)
        symbols = self.symbols.encode(self.spell((prompt.text if prompt else "") + text))
        if not len(symbols):
            raise UserError(f"There is nothing to say in {text!r}.")
        lead = prompt.frames if prompt else 0
        total = max(lead + (self.free_frames(text, prompt) if frames is None else frames), len(known) + 1)
        if self.network.architecture.text != "stretched":
            total = max(total, len(symbols) + 1)  # or the text would be cut
        return Utterance(symbols, known, lead, total, noise_seed)

    def batches(self, utterances: Sequence[Utterance], most: int | None = None) -> Iterator[list[int]]:
        """Places in `utterances`, longest first, grouped so that little is padding."""
        device, width = self.network.noisy.weight.device, self.network.architecture.width
        room = min(_BATCH_SIZE[device.type], free_bytes(device) // 512) // width
        batch: list[int] = []
        for index in sorted(range(len(utterances)), key=lambda i: -utterances[i].frames):
            longest = utterances[batch[0] if batch else index].frames
            if longest > MAX_FRAMES:
                raise UserError(f"An utterance needs {longest} frames, and the limit is {MAX_FRAMES}.")
            full = len(batch) == most or longest * (len(batch) + 1) > room
            if batch and (full or longest > _MAX_PADDING * utterances[index].frames):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def generate(
        self, utterances: Sequence[Utterance], euler: Euler, batch_size: int | None = None
    ) -> Iterator[dict[int, Float[Tensor, "frame feature"]]]:
        """Each finished batch's features, by place in `utterances`."""
        for batch in self.batches(utterances, batch_size):
            with torch.inference_mode(), steady_attention(), fast_linear(self.network, pack=True):
                made = sample(self.network, [utterances[i] for i in batch], euler)
            yield dict(zip(batch, made, strict=True))
