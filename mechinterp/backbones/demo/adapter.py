"""The bundled models: small Llasa-style Llamas over one token a word and 12.5 codes a second."""

from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from safetensors.torch import load_file
from torch import Tensor

from mechinterp.backbones import stacked_mels
from mechinterp.backbones.causal_lm import CausalLmBackbone
from mechinterp.backbones.demo import codec
from mechinterp.backbones.demo.lexicon import MAX_WORDS, STOP, Lexicon, split_text
from mechinterp.backbones.protocol import Prompt
from mechinterp.checkpoints.loading import revision_of
from mechinterp.errors import UserError
from mechinterp.judge import SMALL_JUDGE
from mechinterp.sampling import Sampling

WEIGHTS = Path(__file__).parent / "weights"


class DemoBackbone(CausalLmBackbone):
    """`source` is a bundled name, or a rebuilt checkpoint whose parent folder holds the codec."""

    architecture = "demo"
    sample_rate = stacked_mels.SAMPLE_RATE
    frame_rate = stacked_mels.SAMPLE_RATE / stacked_mels.SAMPLES_PER_FRAME
    max_text_tokens = MAX_WORDS + 1  # the longest training text, with its full stop
    default_judge = SMALL_JUDGE

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        folder = WEIGHTS / source if source in ("demo", "demo-twin") else Path(source).resolve()
        if not (folder.parent / "codec.safetensors").exists():
            raise UserError(f"{source!r} is not a demo checkpoint: no codec.safetensors beside it.")
        super().__init__(str(folder), device, dtype)
        self.revision += f", codec {revision_of(str(folder.parent))}"
        self.stop_ids = torch.tensor([STOP], device=device)
        self.lexicon = Lexicon.read(folder.parent)
        with torch.device("meta"):
            self.decoder = codec.Decoder()
        self.decoder.load_state_dict(load_file(folder.parent / "codec.safetensors"), assign=True)
        self.decoder.to(device, torch.float32).requires_grad_(False)

    @property
    def sampling(self) -> Sampling:
        return Sampling(temperature=0.8, top_k=50)

    def prompt(self, text: str) -> Prompt:
        tokens = split_text(text)
        ids = self.lexicon.prompt_ids([token for token, _ in tokens])
        spans = [span for _, span in tokens]
        return Prompt(self.embed_ids(ids), range(1, len(ids) - 1), spans, penalised=ids, ids=ids)

    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"]:
        return self.voiced(frames[frames < codec.CODES])

    def voiced(self, codes: Int[Tensor, " frame"]) -> Float[np.ndarray, " sample"]:
        if not len(codes):
            return np.zeros(0, np.float32)
        return stacked_mels.waveform(self.decoder(codes[None])[0]).cpu().numpy()
