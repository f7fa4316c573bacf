"""XTTS-v2, through coqui-tts. Its vocoder reads the stack's states, not the codes."""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from TTS.tts.configs.xtts_config import XttsConfig
from TTS.tts.models.xtts import Xtts

from mechinterp.backbones.lookup import looked_up
from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.backbones.voice import Voice
from mechinterp.checkpoints.loading import (
    checkpoint_file,
    checkpoint_folder,
    expecting,
    quiet,
    read_config,
    revision_of,
)
from mechinterp.errors import UserError, unknown
from mechinterp.sampling import Sampling

_FILES = ("config.json", "vocab.json", "model.pth")
_CONSENT = "COQUI_TOS_AGREED"  # coqui-tts's own switch
_SPACE, _CLIP_RATE = "[SPACE]", 22_050
_PLACEHOLDER = 1  # stands for the prompt in upstream's ids, so the repetition penalty covers it


def _origins(cleaned: str, text: str) -> list[tuple[int, int]]:
    """For each character of the cleaned text, the characters of the original that it came from."""
    origins = []
    folded = "".join(character.lower()[0] for character in text)
    for kind, start, end, source, source_end in Levenshtein.opcodes(cleaned, folded).as_list():
        if kind == "equal":
            origins += [(at, at + 1) for at in range(source, source_end)]
        else:  # a number or an abbreviation that was spelt out
            source = min(source, len(text) - 1)
            origins += [(source, max(source_end, source + 1))] * (end - start)
    return origins


class XttsBackbone(Backbone):
    architecture, cloning, default_dtype = "xtts", "always", "float32"
    refills = vocodes_hidden = vocodes_stop = True

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype, language: str = "en") -> None:
        if not Path(source).is_dir() and os.environ.get(_CONSENT) != "1":
            raise UserError(
                f"{source} is under the Coqui Public Model License, which allows non-commercial use only. "
                f"Read it at https://huggingface.co/coqui/XTTS-v2; if you accept it, set {_CONSENT}=1."
            )
        folder = checkpoint_folder(source, _FILES)
        for name in _FILES:
            checkpoint_file(str(folder), name)
        with expecting(source, "XTTS"), quiet():
            if read_config(folder / "config.json")["model"] != "xtts":
                raise UserError(f"{source!r} is a Coqui checkpoint, but not XTTS.")
            self._config = XttsConfig()
            self._config.load_json(str(folder / "config.json"))
            if language not in self._config.languages:
                raise unknown("language", language, self._config.languages)
            self._net = Xtts(self._config)
            try:
                self._net.load_checkpoint(self._config, folder, speaker_file_path=folder / "no speakers")
            except (RuntimeError, pickle.UnpicklingError) as error:
                cause = " ".join(str(error).split())[:200]
                raise UserError(f"{source!r} is not a whole XTTS checkpoint: {cause}") from error
        self._net.to(device).requires_grad_(False).train(False)
        self._language, self._gpt = language.partition("-")[0], self._net.gpt
        self.revision = revision_of(source, _FILES)
        self.stack = self._gpt.gpt
        # Upstream has a function here, which other tools cannot wrap.
        self.stack.wpe = nn.Embedding.from_pretrained(
            torch.zeros(self.stack.config.n_positions, self._gpt.model_dim, device=device)
        )
        self.head, self.head_norm = self._gpt.mel_head, self._gpt.final_norm
        for part in (self.stack, self.head, self._gpt.final_norm):
            part.to(dtype)
        self.blocks, self.codebook_sizes = self.stack.h, (self._gpt.num_audio_tokens,)
        self.stop_ids = torch.tensor([self._gpt.stop_audio_token], device=device)
        arguments = self._config.model_args
        self.max_text_tokens = arguments.gpt_max_text_tokens - 2  # below the limit, with the language's token
        self.sample_rate = arguments.output_sample_rate
        self.frame_rate = arguments.input_sample_rate / arguments.gpt_code_stride_len

    @property
    def sampling(self) -> Sampling:
        names = ("temperature", "top_k", "top_p", "repetition_penalty")
        return Sampling().updated(**{name: getattr(self._config, name) for name in names})

    def clone(self, voice: Voice) -> None:
        config = self._config
        audio = voice.at(_CLIP_RATE).clamp(-1, 1)[None, : _CLIP_RATE * config.max_ref_len].to(self.device)
        if config.sound_norm_refs:
            audio = 0.75 * audio / audio.abs().max()
        self._speaker = self._net.get_speaker_embedding(audio, _CLIP_RATE).clone()
        self._latents = self._net.get_gpt_cond_latents(
            audio, _CLIP_RATE, config.gpt_cond_len, config.gpt_cond_chunk_len
        )[0].clone()

    def _tokens(self, text: str) -> tuple[list[int], dict[int, tuple[int, int]]]:
        tokenizer = self._net.tokenizer
        cleaned = tokenizer.preprocess_text(text.strip().lower(), self._language)
        tag = f"[{'zh-cn' if self._language == 'zh' else self._language}]"
        encoding = tokenizer.tokenizer.encode(tag + cleaned.replace(" ", _SPACE))
        origins = _origins(cleaned, text)
        marked = [
            origin for c, origin in zip(cleaned, origins, strict=True) for _ in (_SPACE if c == " " else c)
        ]
        spans = {
            at: (marked[start - len(tag)][0], marked[end - len(tag) - 1][1])
            for at, (start, end) in enumerate(encoding.offsets)
            if start >= len(tag)
        }
        return encoding.ids, spans

    def prompt(self, text: str) -> Prompt:
        gpt, (ids, spans) = self._gpt, self._tokens(text)
        tokens = [gpt.start_text_token, *ids, gpt.stop_text_token]
        places = gpt.text_pos_embedding.emb.weight
        # A text past the table is refused by its length before these embeddings are used.
        written = looked_up(gpt.text_embedding, tokens)
        written = written + places[torch.arange(len(tokens)).clamp(max=len(places) - 1)]
        start = self.embed(self.stop_ids.new_full((1, 1, 1), gpt.start_audio_token), -1, ())[0]
        return Prompt(
            torch.cat([self._latents, written, start]).to(self.dtype),
            [len(self._latents) + 1 + at for at in spans],
            list(spans.values()),
            penalised=[_PLACEHOLDER, gpt.start_audio_token],
            max_frames=gpt.max_gen_mel_tokens,
        )

    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        places = self._gpt.mel_pos_embedding.emb.weight[offset + 1 : offset + 1 + frames.shape[1]]
        return (self._gpt.mel_embedding(frames[..., 0]) + places).to(self.dtype)

    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"]:
        if hidden is None or not len(hidden):
            return np.zeros(0, np.float32)
        latents = self._gpt.final_norm(hidden)[None].float()
        return self._net.hifigan_decoder(latents, g=self._speaker).ravel().cpu().numpy()
