"""Llasa: a Llama that writes XCodec2 codes as the tokens <|s_N|>."""

import re
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import Xcodec2Model

from mechinterp.accel.linear import fast_linear
from mechinterp.backbones.causal_lm import CausalLmBackbone, around_text, load_tokenizer
from mechinterp.backbones.protocol import Prompt
from mechinterp.backbones.spectra import kaldi_fbank
from mechinterp.backbones.voice import Voice
from mechinterp.checkpoints.loading import load_strictly, revision_of
from mechinterp.errors import UserError
from mechinterp.sampling import Sampling

CODEC = "HKUSTAudio/xcodec2-hf"
_STOP = "<|SPEECH_GENERATION_END|>"
_SPEECH_TOKEN = re.compile(r"<\|s_(\d+)\|>")
_MESSAGES = [
    {
        "role": "user",
        "content": "Convert the text to speech:<|TEXT_UNDERSTANDING_START|>{text}<|TEXT_UNDERSTANDING_END|>",
    },
    {"role": "assistant", "content": "<|SPEECH_GENERATION_START|>"},
]


class LlasaBackbone(CausalLmBackbone):
    """A checkpoint folder may hold its own codec in `codec/`; otherwise the released one is used."""

    architecture, cloning = "llasa", "optional"

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        self.tokenizer = load_tokenizer(source)
        vocabulary = self.tokenizer.get_vocab()
        codes = {i: int(m[1]) for t, i in vocabulary.items() if (m := _SPEECH_TOKEN.fullmatch(t))}
        if _STOP not in vocabulary or not codes or not self.tokenizer.chat_template:
            raise UserError(
                f"{source!r} is not a Llasa checkpoint: its tokenizer lacks the speech tokens or "
                f"the chat template. For a language model, use text:{source}."
            )
        super().__init__(source, device, dtype)
        if (largest := max(vocabulary[_STOP], *codes)) >= self.codebook_sizes[0]:
            raise UserError(
                f"The tokenizer of {source!r} has speech tokens up to {largest}, and the model has "
                f"embeddings for 0 to {self.codebook_sizes[0] - 1}. Use the checkpoint's own tokenizer."
            )
        self.stop_ids = torch.tensor([vocabulary[_STOP]], device=device)
        self._code_of_token = torch.full(self.codebook_sizes, -1)
        self._code_of_token[list(codes)] = torch.tensor(list(codes.values()))
        self._around = around_text(self.tokenizer, _MESSAGES, continue_final_message=True)
        self._reference = torch.zeros(0, dtype=torch.long)

        own_codec = Path(source) / "codec"
        codec_source = str(own_codec) if own_codec.is_dir() else CODEC
        self.codec = load_strictly(Xcodec2Model, codec_source, torch.device("cpu"), torch.float32)
        # Only the decoding half needs the device.
        self.codec.quantizer.to(device)
        self.codec.acoustic_decoder.to(device)
        self.revision += f", codec {revision_of(codec_source)}"
        self.sample_rate = self.codec.config.sampling_rate
        self.frame_rate = self.sample_rate / self.codec.config.hop_length

    @property
    def sampling(self) -> Sampling:
        # The model card sets temperature and top-p, and so inherits top-k 50 from transformers.
        return Sampling(temperature=0.8, top_k=50)

    @property
    def ordinary_ids(self) -> list[list[int]]:
        return [torch.where(self._code_of_token >= 0)[0].tolist()]

    def clone(self, voice: Voice) -> None:
        codec, hop = self.codec, self.codec.config.hop_length
        # What XCodec2's feature extractor does, which itself needs torchaudio.
        audio = voice.at(self.sample_rate)
        audio = torch.nn.functional.pad(audio, (0, hop - len(audio) % hop))
        bank = kaldi_fbank(2**15 * torch.nn.functional.pad(audio, (hop // 2, hop // 2)))
        bank = (bank - bank.mean(0)) / (bank.var(0) + 1e-7).sqrt()
        codec.quantizer.cpu()
        self._reference = (
            codec.encode(audio[None, None], bank.reshape(1, -1, 2 * bank.shape[1])).audio_codes.ravel().long()
        )
        codec.quantizer.to(self.device)
        spoken = "".join(f"<|s_{code}|>" for code in self._reference.tolist())
        self._around = f"{self._around[0]}{voice.text} ", self._around[1] + spoken

    def prompt(self, text: str) -> Prompt:
        before, after = self._around
        return self.tokenised_prompt(self.tokenizer, before, text, after, add_special_tokens=False)

    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"]:
        codes = self._code_of_token[frames[:, 0].cpu()]
        codes = codes[codes >= 0]  # text tokens can be sampled, and have no sound
        if not len(codes):
            return np.zeros(0, np.float32)
        codes = torch.cat([self._reference, codes])
        with fast_linear(self.codec.acoustic_decoder):
            audio = self.codec.decode(audio_codes=codes[None, None].to(self.device)).audio_values
        return audio.ravel()[len(self._reference) * self.codec.config.hop_length :].cpu().numpy()
