"""What the engine needs from a model family. An adapter holds no decode loop of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import PreTrainedModel

from mechinterp.judge import DEFAULT_JUDGE
from mechinterp.sampling import Sampling


@dataclass(frozen=True)
class Prompt:
    """Everything before the first frame. Its last position predicts frame 0."""

    embeds: Float[Tensor, "position width"]
    # Where each text token sits. A family that streams its text may name positions past the prompt.
    text_positions: Sequence[int]
    text_spans: Sequence[tuple[int, int]]  # each text token's characters in the text
    penalised: Sequence[int] = ()  # ids that the repetition penalty covers from the start
    state: Any = None  # the family's own: a speaker vector, reference frames, a text track

    def __len__(self) -> int:
        return len(self.embeds)


class Draw(Protocol):
    """The engine's sampler for one step. Its noise belongs to (text, seed, step, codebook)."""

    step: int

    def first(self, logits: Float[Tensor, "item token"]) -> Int[Tensor, " item"]:
        """Draw codebook 0 with the caller's settings, repetition rules included."""

    def further(
        self, logits: Float[Tensor, "item token"], codebook: int, sampling: Sampling
    ) -> Int[Tensor, " item"]:
        """Draw a later codebook, for families with a depth decoder."""


class Backbone(ABC):
    """An autoregressive model: a transformers stack that reads embeddings and predicts frames."""

    name: str  # as given to `load`
    architecture: str  # checkpoints of one architecture are not independent evidence
    revision: str
    stack: PreTrainedModel  # takes `inputs_embeds`; returns normalised states
    blocks: Sequence[nn.Module]
    head: nn.Module
    stop_ids: Int[Tensor, " token"]
    codebook_sizes: tuple[int, ...]
    max_positions: int | None = None
    max_text_tokens: int | None = None
    frame_rate: float | None = None  # frames a second; None for a model that does not speak
    sample_rate: int = 0
    vocodes_hidden = False  # True if `decode` needs the stack's final states
    default_judge = DEFAULT_JUDGE

    @property
    def device(self) -> torch.device:
        return self.stack.device

    @property
    def dtype(self) -> torch.dtype:
        return self.stack.dtype

    @property
    @abstractmethod
    def sampling(self) -> Sampling:
        """The settings that the checkpoint ships with."""

    @abstractmethod
    def prompt(self, text: str) -> Prompt: ...

    @abstractmethod
    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        """The stack's inputs for frames `offset`, `offset` + 1 and so on."""

    def logits(self, hidden: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows token"]:
        """Codebook 0's logits, from the stack's normalised output."""
        return self.head(hidden)

    def next_frame(
        self, hidden: Float[Tensor, "item width"], draw: Draw, prompts: Sequence[Prompt]
    ) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        """Each row's next frame, and whether the row stops instead."""
        token = draw.first(self.logits(hidden))
        return token[:, None], torch.isin(token, self.stop_ids)

    @abstractmethod
    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"] | str:
        """The audio of the generated frames alone, or their text if the model does not speak."""

    def reader(self) -> "Backbone":
        """This model set up to read a text out. Speech models already are."""
        return self

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self.blocks)} blocks, {self.dtype}, on {self.device}>"
