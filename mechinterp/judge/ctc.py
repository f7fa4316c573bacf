"""A transformers CTC model as a source of per-frame letter posteriors, for audio of any length."""

import math

import numpy as np
import torch
from jaxtyping import Float
from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

from mechinterp.accel.linear import fast_linear
from mechinterp.accel.wav2vec2 import speed_up
from mechinterp.checkpoints.loading import load_strictly, loading, revision_of
from mechinterp.device import pick_device
from mechinterp.errors import UserError
from mechinterp.judge.by_sound import Alphabet, spot_words
from mechinterp.judge.normalise import is_unspaced, words_of
from mechinterp.judge.records import Word
from mechinterp.method import DEFAULT, Method
from mechinterp.stimuli import Item

WINDOW_S = 16.0
OVERLAP_S = 2.0
_PAPER_CHUNK_S, _PAPER_LEAD_S = 25.0, 0.25


class CtcRecogniser:
    def __init__(self, name: str, device: str | torch.device | None = None) -> None:
        self.name = name
        self.device = pick_device(device)
        # masked_spec_embed serves training alone, and most released checkpoints leave it out.
        self.model = load_strictly(
            AutoModelForCTC, name, self.device, torch.float32, unused=("masked_spec_embed",)
        )
        speed_up(self.model)
        with loading(name):
            self.extractor = AutoFeatureExtractor.from_pretrained(name)
            tokenizer = AutoTokenizer.from_pretrained(name)
        self.revision = revision_of(name)
        self.sample_rate: int = self.extractor.sampling_rate
        self.hop = self._measure_hop()
        tokens = tokenizer.convert_ids_to_tokens(range(self.model.config.vocab_size))
        self.alphabet = Alphabet(
            tuple("" if t in tokenizer.all_special_tokens else t.lower() for t in tokens),
            blank=tokenizer.pad_token_id,
            delimiter=getattr(tokenizer, "word_delimiter_token_id", None) or -1,
        )
        self._tokenizer = tokenizer
        # Counting by sound needs one symbol a letter. Word pieces and phonemes give only a transcript.
        self.counts_by_sound = self.alphabet.delimiter >= 0 and all(
            len(symbol) <= 1 for symbol in self.alphabet.symbols
        )

    def _measure_hop(self) -> int:
        """Samples per output frame. Not every architecture's config states it."""
        noise = np.random.default_rng(0).standard_normal(2 * self.sample_rate, np.float32)
        if getattr(self.model.config, "add_adapter", False) or not hasattr(self.model.config, "conv_stride"):
            shorter = noise[: int(1.2 * self.sample_rate)]
            gained = len(self.window(noise)) - len(self.window(shorter))
            return round((len(noise) - len(shorter)) / gained)
        return math.prod(self.model.config.conv_stride)

    def check(self, item: Item) -> None:
        for word in item.counted_words if self.counts_by_sound else ():
            if self.alphabet.spell(word) is None:
                raise UserError(
                    f"The judge {self.name} has no letters to write {word!r} (item {item.id}). "
                    "Choose a judge for that language with --judge."
                )

    def hear(
        self, audio: Float[np.ndarray, " sample"], item: Item, method: Method = DEFAULT
    ) -> tuple[str, list[Word] | None]:
        """The greedy transcript, and each of the item's words that the sound holds."""
        if method.counts_transcript:
            size, lead = (int(s * self.sample_rate) for s in (_PAPER_CHUNK_S, _PAPER_LEAD_S))
            chunks = (audio[max(0, at - lead) : at + size] for at in range(0, len(audio), size))
            return " ".join(self.transcribe(self.window(chunk)) for chunk in chunks).strip(), None
        posteriors = self.posteriors(audio)
        return self.transcribe(posteriors), self.find_words(posteriors, item)

    def transcript(self, audio: Float[np.ndarray, " sample"]) -> str:
        return self.transcribe(self.posteriors(audio))

    def find_words(self, posteriors: Float[np.ndarray, "frame symbol"], item: Item) -> list[Word] | None:
        if not self.counts_by_sound:
            return None
        spaced = not is_unspaced(item.target)
        rivals = [*item.counted_words, *(words_of(item.text) if spaced else ())]
        frame_s = self.hop / self.sample_rate
        return [
            Word(
                spot.word,
                round(spot.first_frame * frame_s, 3),
                round((spot.last_frame + 1) * frame_s, 3),
            )
            for spot in spot_words(posteriors, self.alphabet, rivals, spaced=spaced)
        ]

    def window(self, audio: Float[np.ndarray, " sample"]) -> Float[np.ndarray, "frame symbol"]:
        inputs = self.extractor(audio, sampling_rate=self.sample_rate, return_tensors="pt")
        with fast_linear(self.model):
            logits = self.model(**inputs.to(self.device)).logits[0]
        return logits.log_softmax(-1).cpu().numpy()

    def windows(self, clips: list[Float[np.ndarray, " sample"]]) -> list[Float[np.ndarray, "frame symbol"]]:
        """The same for several, in one pass if padding cannot reach them. It would move a group norm."""
        config = self.model.config
        if config.model_type != "wav2vec2" or config.feat_extract_norm != "layer" or config.add_adapter:
            return [CtcRecogniser.window(self, audio) for audio in clips]
        inputs = self.extractor(
            clips,
            sampling_rate=self.sample_rate,
            return_tensors="pt",
            padding=True,
            return_attention_mask=True,
        )
        with torch.no_grad():
            posteriors = self.model(**inputs.to(self.device)).logits.log_softmax(-1).cpu().numpy()
        frames = self.model._get_feat_extract_output_lengths(torch.tensor([len(audio) for audio in clips]))
        return [row[:count] for row, count in zip(posteriors, frames.tolist(), strict=True)]

    def posteriors(self, audio: Float[np.ndarray, " sample"]) -> Float[np.ndarray, "frame symbol"]:
        """Log-probabilities for each frame, from overlapping windows joined where both are silent."""
        size = int(WINDOW_S * self.sample_rate) // self.hop
        overlap = int(OVERLAP_S * self.sample_rate) // self.hop
        frames = -(-len(audio) // self.hop)
        windows = max(1, -(-(frames - overlap) // (size - overlap)))
        stride = -(-(frames - overlap) // windows)  # equal windows, so that none is a stub
        if windows == 1:
            return self.window(audio)
        parts = [self.window(audio[: (stride + overlap) * self.hop])]
        consumed = 0  # frames cut from the front of the latest window
        for start in range(stride, stride * windows, stride):
            later = self.window(audio[start * self.hop : (start + stride + overlap) * self.hop])
            shared = parts[-1][stride - consumed :]
            seam = self._seam(shared, later[: len(shared)])
            parts[-1] = parts[-1][: stride - consumed + seam]
            parts.append(later[seam:])
            consumed = seam
        return np.concatenate(parts)

    def _seam(
        self, earlier: Float[np.ndarray, "frame symbol"], later: Float[np.ndarray, "frame symbol"]
    ) -> int:
        """The frame near the middle of an overlap around which both windows are surest of a blank.

        Two windows can place one letter a frame or two apart, so a seam beside it doubles or drops it.
        """
        blank = earlier[:, self.alphabet.blank] + later[:, self.alphabet.blank]
        calm = np.convolve(blank, [1, 2, 4, 4, 2, 1], mode="same")
        margin = len(calm) // 3
        return margin + int(calm[margin:-margin].argmax())

    def transcribe(self, posteriors: Float[np.ndarray, "frame symbol"]) -> str:
        """The greedy transcript, as the recogniser writes it."""
        return " ".join(self._tokenizer.decode(posteriors.argmax(-1).tolist()).split())
