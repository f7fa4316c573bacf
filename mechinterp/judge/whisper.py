"""Whisper as a judge. It gives a transcript only, and is known to collapse repeats."""

import numpy as np
import torch
from jaxtyping import Float
from transformers import AutoProcessor, WhisperForConditionalGeneration

from mechinterp.accel.linear import fast_linear
from mechinterp.checkpoints.loading import load_strictly, loading, quiet, revision_of
from mechinterp.device import pick_device
from mechinterp.method import DEFAULT, Method
from mechinterp.stimuli import Item, set_called


class WhisperRecogniser:
    def __init__(self, name: str, device: str | torch.device | None = None) -> None:
        self.name = name
        self.device = pick_device(device)
        self.model = load_strictly(WhisperForConditionalGeneration, name, self.device, torch.float32)
        with loading(name):
            self.processor = AutoProcessor.from_pretrained(name)
        self.revision = revision_of(name)
        self.sample_rate: int = self.processor.feature_extractor.sampling_rate

    def check(self, item: Item) -> None:
        """Whisper's byte-level tokens can write any word."""

    def hear(
        self, audio: Float[np.ndarray, " sample"], item: Item, method: Method = DEFAULT
    ) -> tuple[str, None]:
        return self._written(audio, set_called(item.set).language, beams=1), None

    def transcript(self, audio: Float[np.ndarray, " sample"]) -> str:
        return self._written(audio, "en", beams=5)  # as F5-TTS's evaluation decodes

    def _written(self, audio: Float[np.ndarray, " sample"], language: str | None, beams: int) -> str:
        # Past 30 s, Whisper moves through the clip by its own timestamps.
        long = len(audio) > self.processor.feature_extractor.n_samples
        inputs = self.processor(
            audio,
            sampling_rate=self.sample_rate,
            return_tensors="pt",
            return_attention_mask=True,
            truncation=False,
            padding="longest" if long else "max_length",
        ).to(self.device)
        options = {}
        if getattr(self.model.generation_config, "is_multilingual", False):
            options = {"task": "transcribe", "language": language}
        with quiet(), fast_linear(self.model):
            tokens = self.model.generate(**inputs, return_timestamps=long, num_beams=beams, **options)
            return self.processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()
