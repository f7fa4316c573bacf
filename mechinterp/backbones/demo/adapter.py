"""The bundled models: small Llasa-style Llamas over words or pieces of words, then speech codes."""

from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from safetensors.torch import load_file
from torch import Tensor

from mechinterp.backbones import stacked_mels
from mechinterp.backbones.causal_lm import CausalLmBackbone
from mechinterp.backbones.demo import codec
from mechinterp.backbones.demo.design import Design
from mechinterp.backbones.demo.lexicon import MAX_WORDS, STOP, Lexicon, split_text
from mechinterp.backbones.protocol import Prompt
from mechinterp.checkpoints.loading import revision_of
from mechinterp.errors import UserError
from mechinterp.judge import SMALL_JUDGE
from mechinterp.sampling import Sampling

WEIGHTS = Path(__file__).parent / "weights"
# A model's revision covers the folder of its codec, so each codec has its own.
LETTERS_WEIGHTS = Path(__file__).parent / "letters_weights"
_CODEC_FOLDERS = {"demo": WEIGHTS, "demo-twin": WEIGHTS, "demo-letters": LETTERS_WEIGHTS}
_MAX_WORDS_AND_MARKS = MAX_WORDS + 1  # the longest training text, with its full stop


class DemoBackbone(CausalLmBackbone):
    """`source` is a bundled name, or a rebuilt checkpoint whose parent folder holds the codec."""

    architecture = "demo"
    sample_rate = stacked_mels.SAMPLE_RATE
    default_judge = SMALL_JUDGE

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        folder = _CODEC_FOLDERS[source] / source if source in _CODEC_FOLDERS else Path(source).resolve()
        if not (folder.parent / "codec.safetensors").exists():
            raise UserError(f"{source!r} is not a demo checkpoint: no codec.safetensors beside it.")
        super().__init__(str(folder), device, dtype)
        self.revision += f", codec {revision_of(str(folder.parent))}"
        self.stop_ids = torch.tensor([STOP], device=device)
        self.lexicon = Lexicon.read(folder.parent)
        self.max_text_tokens = _MAX_WORDS_AND_MARKS * max(map(len, self.lexicon.ids.values()))
        self.design = Design.read(folder.parent)
        self.frame_rate = self.design.frame_rate
        with torch.device("meta"):
            self.decoder = codec.Decoder(self.design)
        self.decoder.load_state_dict(load_file(folder.parent / "codec.safetensors"), assign=True)
        self.decoder.to(device, torch.float32).requires_grad_(False)

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self.design.sampling)

    def prompt(self, text: str) -> Prompt:
        tokens = split_text(text)
        ids = self.lexicon.prompt_ids([token for token, _ in tokens])
        # Where words differ in their number of tokens, the limit on tokens lets too many short ones by.
        if self.lexicon.letters_per_token and len(tokens) > _MAX_WORDS_AND_MARKS:
            raise UserError(
                f"The text is too long for this demo model: {len(tokens)} words and punctuation marks, "
                f"and the limit is {_MAX_WORDS_AND_MARKS}."
            )
        spans = [
            (at + start, at + end) for token, (at, _) in tokens for start, end in self.lexicon.cuts(token)
        ]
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
