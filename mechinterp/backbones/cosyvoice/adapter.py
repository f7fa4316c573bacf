"""CosyVoice2's language model, which clones a voice from its tokens and transcript."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import Qwen2Config, Qwen2Model

from mechinterp.backbones.causal_lm import load_tokenizer
from mechinterp.backbones.cosyvoice.recipe import Recipe
from mechinterp.backbones.cosyvoice.reference import SAMPLE_RATE, reference_of
from mechinterp.backbones.cosyvoice.vocoder import Vocoder
from mechinterp.backbones.lookup import looked_up
from mechinterp.backbones.protocol import Backbone, Prompt, ignores_offset
from mechinterp.backbones.voice import Voice
from mechinterp.checkpoints.loading import (
    checkpoint_file,
    checkpoint_folder,
    expecting,
    read_config,
    revision_of,
)
from mechinterp.checkpoints.weights import filled, read_weights, renamed
from mechinterp.errors import UserError
from mechinterp.sampling import Sampling

_BASE = "CosyVoice-BlankEN"
_FILES = (
    "cosyvoice2.yaml", "llm.pt", "flow.pt", "hift.pt", "campplus.onnx", "speech_tokenizer_v2.onnx",
    f"{_BASE}/*.json", f"{_BASE}/*.txt",
)  # fmt: skip
_RENAMES = {r"^llm\.model\.lm_head\.": None, r"^llm\.model\.model\.": "stack."}
# Upstream adds these when it loads the tokenizer, and their order fixes their ids.
_ADDED_TOKENS = """
    <|im_start|> <|im_end|> <|endofprompt|> [breath] <strong> </strong> [noise] [laughter] [cough]
    [clucking] [accent] [quick_breath] <laughter> </laughter> [hissing] [sigh] [vocalized-noise]
    [lipsmack] [mn]
""".split()  # noqa: SIM905
_STOPS = 3  # the ids after the speech tokens
_FEWEST_FRAMES_A_TOKEN, _MOST_FRAMES_A_TOKEN, _RECENT = 2, 20, 10


class CosyVoice2(nn.Module):
    def __init__(self, config: Qwen2Config, speech_tokens: int) -> None:
        super().__init__()
        self.stack = Qwen2Model(config)
        self.llm_embedding = nn.Embedding(2, config.hidden_size)
        self.speech_embedding = nn.Embedding(speech_tokens + _STOPS, config.hidden_size)
        self.llm_decoder = nn.Linear(config.hidden_size, speech_tokens + _STOPS)


class CosyVoice2Backbone(Backbone):
    architecture, cloning, refills, sample_rate = "cosyvoice2", "always", True, SAMPLE_RATE
    default_dtype = "float32"

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        self._folder = folder = checkpoint_folder(source, _FILES)
        with expecting(source, "CosyVoice2"):
            self._recipe = recipe = Recipe(checkpoint_file(str(folder), "cosyvoice2.yaml"))
            speech_tokens = recipe.get("llm", "speech_token_size")
            self.frame_rate = recipe.get("token_frame_rate")
            top_p, top_k, window, share = (
                recipe.get("llm", "sampling", key) for key in ("top_p", "top_k", "win_size", "tau_r")
            )
            self._top_hz = recipe.get("feat_extractor", "fmax") or SAMPLE_RATE / 2
        if window != _RECENT:
            raise UserError(
                f"{source!r} looks back over {window} tokens when it samples, and the engine over {_RECENT}."
            )
        self._sampling = Sampling(
            top_p=top_p, top_k=top_k, repetition_aware=share, redraw_differs=True, top_p_of_all=True
        )
        config = Qwen2Config(**read_config(folder / _BASE / "config.json"))
        weights = renamed(read_weights(checkpoint_file(str(folder), "llm.pt")), _RENAMES)
        self._net = filled(lambda: CosyVoice2(config, speech_tokens), weights, source, dtype).to(device)
        self.tokenizer, self.revision = load_tokenizer(str(folder / _BASE)), revision_of(source, _FILES)
        self.tokenizer.add_tokens(_ADDED_TOKENS, special_tokens=True)
        self.stack, self.head, self.blocks = self._net.stack, self._net.llm_decoder, self._net.stack.layers
        self.max_positions, self.codebook_sizes = config.max_position_embeddings, (speech_tokens + _STOPS,)
        self.stop_ids = torch.arange(speech_tokens, speech_tokens + _STOPS, device=device)

    @property
    def sampling(self) -> Sampling:
        return self._sampling

    @property
    def early_stop_ids(self) -> Int[Tensor, " token"]:
        return self.stop_ids[:1]

    @cached_property
    def _vocoder(self) -> Vocoder:
        return Vocoder(self._folder, self._recipe, self.device)

    def clone(self, voice: Voice) -> None:
        self._reference = reference_of(voice, self._folder, self._top_hz)
        self._reference_text = self.tokenizer(voice.text)["input_ids"]

    def prompt(self, text: str) -> Prompt:
        encoding = self.tokenizer(text, return_offsets_mapping=True, verbose=False)
        count, first = len(encoding["input_ids"]), 1 + len(self._reference_text)
        written = looked_up(self.stack.embed_tokens, self._reference_text + encoding["input_ids"])
        start, turn = self._net.llm_embedding.weight.split(1)
        spoken = self._net.speech_embedding(self._reference.tokens[None].to(self.device))[0]
        return Prompt(
            torch.cat([start, written, turn, spoken]),
            range(first, first + count),
            encoding["offset_mapping"],
            min_frames=_FEWEST_FRAMES_A_TOKEN * count,
            max_frames=_MOST_FRAMES_A_TOKEN * count,
        )

    @ignores_offset
    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        return self._net.speech_embedding(frames[..., 0])

    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"]:
        tokens = frames[frames < self.stop_ids[0]]
        return (
            self._vocoder(tokens, self._reference).cpu().numpy() if len(tokens) else np.zeros(0, np.float32)
        )
