"""Qwen3-TTS's Base checkpoints. Each position is a text track added to an audio track."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import DynamicCache, Qwen2Tokenizer

from mechinterp.accel.depth import DepthDecoder
from mechinterp.backbones.lookup import looked_up
from mechinterp.backbones.protocol import Backbone, Draw, Prompt, whole_frame
from mechinterp.backbones.qwen3_tts.codec import Codec
from mechinterp.backbones.qwen3_tts.talker import RENAMES, Qwen3Tts
from mechinterp.backbones.spectra import hifigan_mel
from mechinterp.backbones.voice import Voice
from mechinterp.checkpoints.loading import checkpoint_folder, expecting, loading, read_config, revision_of
from mechinterp.checkpoints.weights import filled, read_safetensors, renamed
from mechinterp.errors import UserError, unknown
from mechinterp.sampling import Sampling

_FILES = ("*.json", "*.txt", "*.safetensors", "speech_tokenizer/*.json", "speech_tokenizer/*.safetensors")
_ROLE = "<|im_start|>assistant\n"
_CONTROL_IDS = 1024  # the top of the first codebook, which is never sampled but for the stop
_MIN_FRAMES = 2
_SHIPPED = {"temperature": 0.9, "top_k": 50, "top_p": 1.0}


class Qwen3TtsBackbone(Backbone):
    """With `streaming`, upstream's default, text that outlasts the reference comes a token a frame."""

    architecture, cloning, refills = "qwen3-tts", "always", True

    def __init__(
        self,
        source: str,
        device: torch.device,
        dtype: torch.dtype,
        language: str = "english",
        streaming: bool = True,
    ) -> None:
        folder = checkpoint_folder(source, _FILES)
        with expecting(source, "Qwen3-TTS"):
            self._config = read_config(folder / "config.json")
            self._talker = self._config["talker_config"]
            if (kind := self._config["tts_model_type"]) != "base":
                raise UserError(
                    f"{source!r} is a Qwen3-TTS {kind} checkpoint. Only the Base ones, which clone a "
                    "voice, load."
                )
            self._language, self._streaming = language.lower(), streaming
            if self._language not in (languages := ["auto", *self._talker["codec_language_id"]]):
                raise unknown("language", language, languages)
            self._generation = read_config(folder / "generation_config.json")
            weights = renamed(read_safetensors(folder), RENAMES)
            self._net = filled(lambda: Qwen3Tts(self._config), weights, source, dtype).to(device)
            self._codec = Codec(folder / "speech_tokenizer", device)
        with loading(str(folder)):
            self.tokenizer = Qwen2Tokenizer.from_pretrained(folder)
        self.revision = revision_of(source, _FILES)
        self.stack, self.head = self._net.stack, self._net.head
        self.blocks, self.max_positions = self.stack.layers, self._talker["max_position_embeddings"]
        self._tables = [self.stack.embed_tokens, *self._net.later_embeddings]
        self.codebook_sizes = tuple(table.num_embeddings for table in self._tables)
        self.stop_ids = torch.tensor([self._talker["codec_eos_token_id"]], device=device)
        self._suppressed = (
            torch.arange(self.codebook_sizes[0], device=device) >= self.codebook_sizes[0] - _CONTROL_IDS
        )
        self._suppressed[self.stop_ids] = False
        self.sample_rate, self.frame_rate = self._codec.sample_rate, self._codec.sample_rate / self._codec.hop
        self._depth_sampling = self._shipped("subtalker_", "subtalker_dosample")

    def _shipped(self, prefix: str, switch: str) -> Sampling:
        settings = {name: self._generation.get(prefix + name, value) for name, value in _SHIPPED.items()}
        return Sampling().updated(
            **settings | ({} if self._generation.get(switch, True) else {"temperature": 0})
        )

    @property
    def sampling(self) -> Sampling:
        return self._shipped("", "do_sample").updated(
            repetition_penalty=self._generation.get("repetition_penalty", 1.05)
        )

    @property
    def early_stop_ids(self) -> Int[Tensor, " token"]:
        return self.stop_ids

    @property
    def ordinary_ids(self) -> list[range]:
        return [range(self._codec.size)] * len(self._tables)

    @property
    def stepping_parts(self) -> Sequence[nn.Module]:
        net = self._net
        return self.stack, self.head, net.predictor, net.later_embeddings, net.later_heads, net.narrow

    def _text(self, ids: Sequence[int]) -> Float[Tensor, "position width"]:
        return looked_up(self._net.text, ids)

    def _marks(self, *names: str) -> Float[Tensor, "position width"]:
        """Control ids of the audio track, or a language's."""
        languages = self._talker["codec_language_id"]
        ids = [languages[name] if name in languages else self._talker[f"codec_{name}_id"] for name in names]
        return self.stack.embed_tokens(torch.tensor(ids, device=self.device))

    def _summed(self, frames: Int[Tensor, "*frames codebook"]) -> Float[Tensor, "*frames width"]:
        return torch.stack([table(frames[..., i]) for i, table in enumerate(self._tables)]).sum(0)

    def clone(self, voice: Voice) -> None:
        audio = voice.at(self.sample_rate)
        self._reference = self._codec.encode(audio).to(self.device)
        self._reference_text = self.tokenizer(voice.text, split_special_tokens=True)["input_ids"]
        speaker = self._net.speaker_encoder(
            hifigan_mel(audio, 1024, 256, 128, 12_000)[None].to(self.device, self.dtype)
        )
        thought = (
            ("nothink", "think_bos") if self._language == "auto" else ("think", "think_bos", self._language)
        )
        marks = torch.cat([self._marks(*thought, "think_eos"), speaker, self._marks("pad")])
        pad, start = self._config["tts_pad_token_id"], self._config["tts_bos_token_id"]
        role = self._text(self.tokenizer(_ROLE)["input_ids"])
        self._opening = torch.cat([role, marks + self._text([pad] * (len(marks) - 1) + [start])])
        self._audio_track = torch.cat([self._marks("bos"), self._summed(self._reference)])

    def prompt(self, text: str) -> Prompt:
        encoding = self.tokenizer(text, split_special_tokens=True, return_offsets_mapping=True, verbose=False)
        ids = [*self._reference_text, *encoding["input_ids"], self._config["tts_eos_token_id"]]
        audio = (
            self._audio_track
            if self._streaming
            else torch.cat([self._marks("pad").expand(len(ids), -1), self._audio_track])
        )
        # The track ends in at least one pad, which then lasts for ever.
        track = self._text(ids + [self._config["tts_pad_token_id"]] * max(1, len(audio) - len(ids) + 1))
        first = len(self._opening) + len(self._reference_text)
        return Prompt(
            torch.cat([self._opening, audio + track[: len(audio)]]),
            range(first, first + len(encoding["input_ids"])),
            encoding["offset_mapping"],
            state=track[len(audio) :],
            min_frames=_MIN_FRAMES,
        )

    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        if frames.shape[1] == 1:  # while decoding, slices are much quicker than a gather for each row
            text = [prompt.state[min(offset, len(prompt.state) - 1), None] for prompt in prompts]
        else:
            steps = offset + torch.arange(frames.shape[1], device=frames.device)
            text = [prompt.state[steps.clamp(max=len(prompt.state) - 1)] for prompt in prompts]
        return self._summed(frames) + torch.stack(text)

    def next_frame(
        self, hidden: Float[Tensor, "item width"], draw: Draw, prompts: Sequence[Prompt]
    ) -> tuple[Int[Tensor, "item codebook"], Tensor]:
        first = draw.first(self.next_logits(hidden).masked_fill(self._suppressed, -torch.inf))
        return whole_frame(self._depth(), hidden, first, draw, self._depth_sampling), first == self.stop_ids

    def _depth(self) -> DepthDecoder:
        net = self._net

        def upstream(
            hidden: Tensor, codebook: int, ids: Int[Tensor, "item 1"], cache: DynamicCache
        ) -> Tensor:
            x = self._tables[codebook - 1](ids)
            x = net.narrow(torch.cat([hidden[:, None], x], 1) if codebook == 1 else x)
            states = net.predictor(inputs_embeds=x, past_key_values=cache, use_cache=True)[0]
            return net.later_heads[codebook - 1](states)

        return DepthDecoder(
            net.predictor,
            len(self._tables),
            lambda codebook, codes: self._tables[codebook](codes),
            net.narrow,
            lambda codebook, state: net.later_heads[codebook - 1](state),
            upstream,
        )

    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"]:
        codes = torch.cat([self._reference, frames[(frames < self._codec.size).all(1)]])
        return self._codec.decode(codes, skip=len(self._reference)).cpu().numpy()
