"""SIM-o: the cosine between speaker embeddings of a prompt and of the speech made from it."""

from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoModelForAudioXVector

from mechinterp.accel.linear import fast_linear
from mechinterp.checkpoints.loading import digest_of, expecting, load_strictly, loading, revision_of
from mechinterp.checkpoints.weights import filled, read_weights, renamed, under
from mechinterp.flow.evaluation.quality import SAMPLE_RATE
from mechinterp.flow.evaluation.quality.ecapa import Ecapa
from mechinterp.flow.evaluation.quality.fairseq import converted

_HEAD_RENAMES = {
    r"^(feature_extract|loss_calculator)\.": None,
    r"Res2Conv1dReluBn\.|SE_Connect\.|^pooling\.": "",
}


class Similarity:
    """`source` is wavlm_large_finetune.pth, for the published scale, or any transformers x-vector model."""

    def __init__(self, source: str, device: torch.device) -> None:
        self._device, self._extractor = device, None
        if Path(source).is_file():
            with expecting(source, "UniSpeech speaker"):
                checkpoint = read_weights(Path(source))["model"]
                encoder, config = converted(under(checkpoint, "feature_extract.model."))
            weights = renamed(checkpoint, _HEAD_RENAMES) | {
                f"wavlm.{key}": value for key, value in encoder.items()
            }
            self._net, self.revision = (
                filled(lambda: Ecapa(config), weights, source).to(device),
                digest_of([Path(source)]),
            )
        else:
            self._net = load_strictly(
                AutoModelForAudioXVector, source, device, torch.float32, unused=("masked_spec_embed",)
            )
            with loading(source):
                self._extractor = AutoFeatureExtractor.from_pretrained(source)
            self.revision = revision_of(source)

    def embedding(self, audio: Float[Tensor, " sample"]) -> Float[Tensor, " width"]:
        with fast_linear(self._net):
            if self._extractor is None:
                return self._net(audio.to(self._device))
            inputs = self._extractor(audio.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
            return self._net(**inputs.to(self._device)).embeddings[0]

    def __call__(self, audio: Float[Tensor, " sample"], prompt: Float[Tensor, " sample"]) -> float:
        return float(torch.cosine_similarity(self.embedding(audio), self.embedding(prompt), dim=0))
