"""VITS, as transformers has it. It predicts each character's duration, then speaks all at once."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from transformers import VitsModel

from mechinterp.backbones.causal_lm import load_tokenizer
from mechinterp.backbones.protocol import Line, Synthesiser
from mechinterp.checkpoints.loading import load_strictly, require_model_type, revision_of
from mechinterp.device import seeded
from mechinterp.errors import UserError
from mechinterp.sampling import Pace


class VitsSynthesiser(Synthesiser):
    architecture = "vits"

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype, speaker: int = 0) -> None:
        require_model_type(source, "vits", "VITS")
        # Its flows are not stable below float32.
        self._net = load_strictly(VitsModel, source, device, torch.float32)
        self.tokenizer, self.revision, config = load_tokenizer(source), revision_of(source), self._net.config
        if not 0 <= speaker < config.num_speakers:
            raise UserError(f"{source!r} has speakers 0 to {config.num_speakers - 1}, not {speaker}.")
        self._speaker, self.sample_rate = speaker, config.sampling_rate
        self.frame_rate = config.sampling_rate / int(np.prod(config.upsample_rates))

    @property
    def device(self) -> torch.device:
        return self._net.device

    @property
    def dtype(self) -> torch.dtype:
        return self._net.dtype

    @property
    def sampling(self) -> Pace:
        config = self._net.config
        return Pace(
            noise=config.noise_scale, duration_noise=config.noise_scale_duration, rate=config.speaking_rate
        )

    def speak(
        self, lines: Sequence[Line], sampling: Pace, batch_size: int | None = None
    ) -> Iterator[dict[int, Float[np.ndarray, " sample"]]]:
        net = self._net
        for place, line in enumerate(lines):
            ids = self.tokenizer(line.text, return_tensors="pt", verbose=False)["input_ids"]
            if ids.shape[1] < 2:
                raise UserError(f"{self.name} has no letters for {line.text[:60]!r}.")
            net.noise_scale, net.noise_scale_duration = sampling.noise, sampling.duration_noise
            with torch.inference_mode(), seeded(line.noise_seed, self.device):
                audio = net(
                    ids.to(self.device), speaker_id=self._speaker, speaking_rate=sampling.rate
                ).waveform
            yield {place: audio.ravel().cpu().numpy()}
