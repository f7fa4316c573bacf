"""F5-TTS, in this package's own flow network. Each item is spoken whole, never in chunks."""

import re
from pathlib import Path

import regex
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.backbones.voice import Voice
from mechinterp.checkpoints.loading import checkpoint_folder, digest_of, expecting
from mechinterp.checkpoints.weights import read_weights
from mechinterp.errors import UserError, unknown
from mechinterp.flow.f5_weights import f5_network
from mechinterp.flow.features import Mel
from mechinterp.flow.model import FlowModel
from mechinterp.flow.symbols import Symbols
from mechinterp.flow.synthesiser import FlowSynthesiser
from mechinterp.store.listing import visible
from mechinterp.store.tables import read_text

# Upstream's configurations, and whether each is from the first release.
_VARIANTS = {"F5TTS_v1_Base": False, "F5TTS_v1_Small": False, "F5TTS_Base": True, "F5TTS_Small": True}
_MARKS = str.maketrans(";\u201c\u201d\u2018\u2019", ",\"\"''")
_WORD = re.compile(r"[a-zA-Z0-9]+(?:[._-][a-zA-Z0-9]+)*%?|[+#&._%-]+")
_LONGEST_REFERENCE_S, _SILENCE_DB, _CHUNK_S, _PAUSE_S = 12, -42, 0.01, 0.05


def spelt(text: str) -> str:
    """As upstream's word splitter leaves it: a word that touches a mark gets a space before it."""
    if regex.search(r"\p{Han}", text):
        raise UserError("F5-TTS reads Chinese as pinyin, which mechinterp does not write.")
    text = text.translate(_MARKS)

    def spaced(word: re.Match) -> str:
        before = text[max(word.start() - 1, 0) : word.start()]
        return " " * (len(word[0]) > 1 and before not in " :'\"") + word[0]

    return _WORD.sub(spaced, text)


def _trimmed(audio: Float[Tensor, " sample"], rate: int) -> Float[Tensor, " sample"]:
    size = round(_CHUNK_S * rate)
    for _ in range(2):  # one end, then the other
        loud = [chunk.square().mean() >= 10 ** (_SILENCE_DB / 10) for chunk in audio.split(size)]
        if not any(loud):
            raise UserError(f"The reference clip never rises above {_SILENCE_DB} dB.")
        audio = audio[size * loud.index(True) :].flip(0)
    return torch.nn.functional.pad(audio, (0, round(_PAUSE_S * rate)))


def _weights_file(source: str, variant: str) -> Path:
    if Path(source).is_file():
        return Path(source)
    # The released repository holds several variants, a folder each.
    wanted = (f"{variant}/*.safetensors", f"{variant}/vocab.txt", "model*.safetensors", "vocab.txt")
    folder = checkpoint_folder(source, wanted)
    folder = folder / variant if (folder / variant).is_dir() else folder
    found = visible(folder, "*.safetensors") or visible(folder, "*.pt")
    if len(found) != 1:
        raise UserError(f"{folder} holds {len(found)} weights files. Name one, as in f5:./model_last.pt.")
    return found[0]


class F5Synthesiser(FlowSynthesiser):
    """`source` holds the weights with their vocab.txt, or is the weights file itself."""

    architecture, cloning = "f5", "always"

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype, variant: str = "") -> None:
        # Upstream keeps weights in a folder named after their configuration.
        variant = variant or next(
            (part for part in Path(source).parts[::-1] if part in _VARIANTS), "F5TTS_v1_Base"
        )
        if variant not in _VARIANTS:
            raise unknown("variant", variant, _VARIANTS)
        path = _weights_file(source, variant)
        vocabulary = path.with_name("vocab.txt")
        symbols, checkpoint = (
            Symbols(read_text(vocabulary).removesuffix("\n").split("\n")),
            read_weights(path),
        )
        with expecting(source, "F5-TTS"):
            network = f5_network(
                checkpoint.get("ema_model_state_dict", checkpoint), _VARIANTS[variant], source, dtype
            )
        if len(symbols) != (rows := network.text.embedding.num_embeddings - 1):
            raise UserError(f"{vocabulary} lists {len(symbols)} symbols, and the weights have {rows}.")
        super().__init__(FlowModel(network.to(device), symbols, Mel.beside(str(path.parent)), spelt))
        self.revision = f"{digest_of([path, vocabulary, *visible(path.parent, 'vocos/*.bin')])}, {variant}"

    def clone(self, voice: Voice) -> None:
        audio = _trimmed(voice.at(self.sample_rate), self.sample_rate)
        if len(audio) > _LONGEST_REFERENCE_S * self.sample_rate:
            raise UserError(
                f"F5-TTS takes a reference clip of up to {_LONGEST_REFERENCE_S} s. Cut yours, and its "
                "voice_text."
            )
        self.audio_prompt = self.flow.audio_prompt(audio, voice.text.removesuffix(".") + ". ")
