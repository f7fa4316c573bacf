"""What differs between the bundled models' codecs, tokenisers and sampling."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mechinterp.backbones import stacked_mels


@dataclass(frozen=True)
class Design:
    """The defaults are those of `demo` and `demo-twin`, whose folder has no design.json."""

    mels_per_frame: int = stacked_mels.MELS_PER_FRAME
    decoder_width: int = 256
    decoder_depth: int = 3
    letters_per_token: int | None = None  # None keeps each word whole
    sampling: dict[str, Any] = field(default_factory=lambda: {"temperature": 0.8, "top_k": 50})

    @property
    def frame_rate(self) -> float:
        return stacked_mels.SAMPLE_RATE / (stacked_mels.HOP * self.mels_per_frame)

    @classmethod
    def read(cls, folder: Path) -> "Design":
        path = folder / "design.json"
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls()

    def write(self, folder: Path) -> None:
        if self != Design():
            (folder / "design.json").write_text(json.dumps(asdict(self)))
