"""`flow:`, a folder that `mechinterp flow train` wrote."""

from collections.abc import Callable

import torch

from mechinterp.checkpoints.loading import revision_of
from mechinterp.checkpoints.weights import filled
from mechinterp.flow.dit import DiT
from mechinterp.flow.features import Compact, Features, Mel
from mechinterp.flow.folder import FlowFolder
from mechinterp.flow.model import FlowModel
from mechinterp.flow.settings import Architecture
from mechinterp.flow.symbols import Symbols
from mechinterp.flow.synthesiser import FlowSynthesiser
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.normalise import words_of


def speller(architecture: Architecture) -> Callable[[str], str]:
    return lambda text: " ".join(words_of(text) if architecture.plain_text else text.split())


def read_features(folder: FlowFolder, architecture: Architecture) -> Features:
    if architecture.features == "mel":
        return Mel.beside(str(folder.path))
    return filled(Compact, folder.read_weights("features"), str(folder.path))


def read_flow_model(source: str, device: torch.device, dtype: torch.dtype) -> FlowModel:
    folder = FlowFolder(source)
    index, weights = folder.read_study(), folder.read_weights("model")
    architecture, symbols = Architecture(**index["settings"]["model"]), Symbols(index["symbols"])
    features = read_features(folder, architecture)
    network = filled(lambda: DiT(architecture, len(symbols), features.size), weights, source, dtype)
    return FlowModel(network.to(device), symbols, features, speller(architecture), index["frames_per_byte"])


class TrainedFlow(FlowSynthesiser):
    """Without a voice, it speaks at the pace of its training speech."""

    architecture, cloning = "flow", "optional"

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(read_flow_model(source, device, dtype))
        self.revision = revision_of(source, ["*.safetensors", "vocos/*.bin"])
        if isinstance(self.flow.features, Compact):
            self.default_judge = SMALL_JUDGE
