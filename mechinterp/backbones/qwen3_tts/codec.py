"""Qwen3-TTS's speech tokenizer: Mimi's encoder, and a decoder made of Qwen3-Omni's parts."""

from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import MimiConfig, MimiModel
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

from mechinterp.accel.linear import fast_linear
from mechinterp.checkpoints.loading import load_strictly, read_config
from mechinterp.checkpoints.weights import filled, read_safetensors, renamed, under

_CHUNK, _CONTEXT = 300, 25  # frames
_LEAST_USAGE = 1e-5
_RENAMES: dict[str, str | None] = {
    r"^quantizer\.": None,  # folded into the code table
    r"^pre_transformer\.(input|output)_proj": r"\1_proj",
}


class Decoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        config = {key: value for key, value in config.items() if key != "layer_types"}
        latent, width = config["latent_dim"], config["hidden_size"]
        self.pre_conv = omni.Qwen3OmniMoeCausalConvNet(config["codebook_dim"], latent, 3)
        self.input_proj, self.output_proj = nn.Linear(latent, width), nn.Linear(width, latent)
        self.pre_transformer = omni.Qwen3OmniMoeCode2WavTransformerModel(Qwen3OmniMoeCode2WavConfig(**config))
        # Omni builds its convolutions at the transformer's width; here they have one of their own.
        wide = omni.Qwen3OmniMoeCode2Wav(
            Qwen3OmniMoeCode2WavConfig(**config | {"hidden_size": latent, "num_hidden_layers": 0})
        )
        self.upsample, self.decoder, self.hop = wide.upsample, wide.decoder, int(wide.total_upsample)
        for part in self.modules():
            if isinstance(part, omni.Qwen3OmniMoeCausalTransConvNet):
                part.left_pad = 0
        self.table = nn.Parameter(
            torch.empty(config["num_quantizers"], config["codebook_size"], config["codebook_dim"])
        )

    def forward(self, codes: Int[Tensor, "frame codebook"]) -> Float[Tensor, " sample"]:
        summed = self.table[torch.arange(codes.shape[1], device=codes.device), codes].sum(1)
        x = self.input_proj(self.pre_conv(summed.T[None]).mT)
        x = self.output_proj(self.pre_transformer(inputs_embeds=x, use_cache=False)[0]).mT
        for part in (*(part for pair in self.upsample.children() for part in pair.children()), *self.decoder):
            x = part(x)
        return x.ravel().clamp(-1, 1)


def _code_table(weights: dict[str, Tensor], codebooks: int) -> Float[Tensor, "codebook token width"]:
    """Each code's centroid, already through its group's output projection."""
    tables = []
    for group, layer in [("first", 0), *(("rest", layer) for layer in range(codebooks - 1))]:
        own = {key: value.float() for key, value in under(weights, f"quantizer.rvq_{group}.").items()}
        sums, usage = (
            own[f"vq.layers.{layer}._codebook.{name}"] for name in ("embedding_sum", "cluster_usage")
        )
        tables.append(sums / usage.clamp(min=_LEAST_USAGE)[:, None] @ own["output_proj.weight"][:, :, 0].T)
    return torch.stack(tables)


class Codec:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._config = folder, read_config(folder / "config.json")
        shape = self._config["decoder_config"]
        weights = under(read_safetensors(folder), "decoder.")
        weights = renamed(weights, _RENAMES) | {"table": _code_table(weights, shape["num_quantizers"])}
        self._decoder = filled(lambda: Decoder(shape), weights, str(folder)).to(device)
        self.sample_rate: int = self._config["output_sample_rate"]
        self.hop, self.size = self._decoder.hop, shape["codebook_size"]

    def encode(self, audio: Float[Tensor, " sample"]) -> Int[Tensor, "frame codebook"]:
        # Upstream's transformers ignores Mimi's sliding window, so it is widened past any clip.
        config = MimiConfig(**self._config["encoder_config"] | {"sliding_window": 1 << 16})
        config.decoder_config = None
        weights = under(read_safetensors(self._folder), "encoder.")
        mimi = load_strictly(
            MimiModel, str(self._folder), torch.device("cpu"), torch.float32, config=config, weights=weights
        )
        codebooks = self._config["encoder_valid_num_quantizers"]
        return mimi.encode(audio[None, None], num_quantizers=codebooks).audio_codes[0].T

    def decode(self, codes: Int[Tensor, "frame codebook"], skip: int) -> Float[Tensor, " sample"]:
        """The audio after the first `skip` frames, in upstream's chunks."""
        chunks = []
        with fast_linear(self._decoder):
            for start in range(0, len(codes), _CHUNK):
                context = min(start, _CONTEXT)
                chunks.append(self._decoder(codes[start - context : start + _CHUNK])[context * self.hop :])
        return torch.cat(chunks)[skip * self.hop :]
