"""The demo model's codec: codes to stacked mel frames, by a small network."""

from jaxtyping import Float, Int
from torch import Tensor, nn

from mechinterp.backbones.demo.design import Design
from mechinterp.backbones.stacked_mels import MELS

CODES = 1024
SILENCE = 0  # the code of a silent frame


class Decoder(nn.Module):
    """Each code's centroid, corrected by convolutions over its neighbours."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        width, depth, features = design.decoder_width, design.decoder_depth, MELS * design.mels_per_frame
        self.centroids = nn.Embedding(CODES, features)
        self.embedding = nn.Embedding(CODES, width)
        self.blocks = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(depth))
        self.correction = nn.Linear(width, features)

    def forward(self, codes: Int[Tensor, "item frame"]) -> Float[Tensor, "item frame feature"]:
        hidden = self.embedding(codes).mT
        for block in self.blocks:
            hidden = hidden + nn.functional.gelu(block(hidden))
        return self.centroids(codes) + self.correction(hidden.mT)
