"""What the engine needs from a model family. An adapter holds no decode loop of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from mechinterp.accel.depth import DepthDecoder
from mechinterp.accel.overrides import AsLoaded
from mechinterp.backbones.voice import Voice
from mechinterp.errors import UserError
from mechinterp.judge import DEFAULT_JUDGE
from mechinterp.sampling import Sampling, Settings, noise_key

Embed = TypeVar("Embed", bound=Callable)


@dataclass(frozen=True)
class Prompt:
    """Everything before the first frame. Its last position predicts frame 0."""

    embeds: Float[Tensor, "position width"]
    # Where each text token sits. A family that streams its text may name positions past the prompt.
    text_positions: Sequence[int]
    text_spans: Sequence[tuple[int, int]]  # each text token's characters in the text
    penalised: Sequence[int] = ()  # ids that the repetition penalty covers from the start
    state: Any = None  # the family's own: a speaker vector, reference frames, a text track
    min_frames: int = 0  # before which the model may not stop
    max_frames: int | None = None  # the model's own limit for this text
    ids: Sequence[int] = ()  # of a language model, which can be called on them in place of `embeds`

    def __len__(self) -> int:
        return len(self.embeds)


class Draw(Protocol):
    """The engine's sampler for one step. Its noise belongs to (text, seed, step, codebook)."""

    plain: bool  # if so, call each module as upstream does, since a user's hook may be on it

    @property
    def step(self) -> int:
        """The frame being drawn. A family that reads this must leave `refills` off."""

    def first(self, logits: Float[Tensor, "item token"]) -> Int[Tensor, " item"]:
        """Draw codebook 0 with the caller's settings, repetition rules included."""

    def further(
        self, logits: Float[Tensor, "item token"], codebook: int, sampling: Sampling
    ) -> Int[Tensor, " item"]:
        """Draw a later codebook, for families with a depth decoder."""

    def replayed(self, work: Callable[..., Tensor], *tensors: Tensor) -> Int[Tensor, "item codebook"]:
        """`work(draw, *tensors)`, as a CUDA graph where there are any. Each tensor has a row an item.

        It must do the same at every step, never read a tensor's values, and draw only with `further`.
        """


def whole_frame(
    depth: DepthDecoder,
    hidden: Float[Tensor, "item width"],
    first: Int[Tensor, " item"],
    draw: Draw,
    sampling: Sampling,
) -> Int[Tensor, "item codebook"]:
    """`first`, with the codes that a depth decoder draws after it."""
    if draw.plain or not depth.agrees(hidden):
        return depth.plain(partial(draw.further, sampling=sampling), hidden, first)
    return draw.replayed(
        lambda own, *x: depth.fast(partial(own.further, sampling=sampling), *x), hidden, first
    )


def ignores_offset(embed: Embed) -> Embed:
    """Marks an `embed` that gives the same at any offset, so that one call can serve rows at any frames."""
    vars(embed)["ignores_offset"] = True
    return embed


class Model(ABC):
    """What every family has. Its constructor takes (source, device, dtype), then any options."""

    name: str  # as given to `load`
    architecture: str  # checkpoints of one architecture are not independent evidence
    revision: str
    frame_rate: float | None = None  # frames a second; None for a model that does not speak
    sample_rate: int = 0
    default_judge = DEFAULT_JUDGE
    cloning: Literal["never", "optional", "always"] = "never"
    voice: Voice | None = None
    default_dtype: str | None = None  # for a family whose own code never runs in bfloat16

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    @abstractmethod
    def sampling(self) -> Settings:
        """The settings that the checkpoint ships with."""

    def clone(self, voice: Voice) -> None:
        """Speak in this voice from now on. `load` calls it once, unless `cloning` is "never"."""
        raise UserError(f"{self.name} cannot clone a voice. Remove voice and voice_text.")

    def reader(self) -> Self:
        """This model set up to read a text out. Speech models already are."""
        return self


class Line(NamedTuple):
    text: str
    seed: int
    seconds: float | None = None  # None leaves the duration to the model

    @property
    def noise_seed(self) -> int:
        return noise_key(self.text, self.seed) % 2**63


class Synthesiser(Model):
    """A model that makes a whole utterance at once. It has no frames to capture or patch."""

    takes_duration = False

    def too_long(self, text: str) -> str | None:
        """Why the model cannot say this text in one piece, if it cannot."""
        return None

    def free_seconds(self, text: str) -> float:
        """The duration that a model that `takes_duration` would choose for itself."""
        raise NotImplementedError

    @abstractmethod
    def speak(
        self, lines: Sequence[Line], sampling: Any, batch_size: int | None = None
    ) -> Iterator[dict[int, Float[np.ndarray, " sample"]]]:
        """Groups of clips, by place in `lines`. A clip's noise belongs to its text and seed."""

    def __repr__(self) -> str:
        return f"<{self.name}: synthesis only, {self.dtype}, on {self.device}>"


class Backbone(Model):
    """An autoregressive model: a transformers stack that reads embeddings and predicts frames."""

    stack: PreTrainedModel  # takes `inputs_embeds`; returns normalised states
    blocks: Sequence[nn.Module]
    head: nn.Module
    stop_ids: Int[Tensor, " token"]
    codebook_sizes: tuple[int, ...]
    max_positions: int | None = None
    max_text_tokens: int | None = None
    vocodes_hidden = False  # True if `decode` needs the stack's final states
    vocodes_stop = False  # True if those include the state that predicts the stop
    refills = False  # True if `next_frame` can serve rows that are at different frames
    head_norm: nn.Module | None = None  # a further norm, between the stack and the head
    as_loaded: AsLoaded

    def __init_subclass__(cls) -> None:
        """Note the modules once the constructor has finished, so that no family need remember to."""
        construct = cls.__init__

        @wraps(construct)
        def noting(self: Backbone, *arguments: Any, **options: Any) -> None:
            construct(self, *arguments, **options)
            if type(self) is cls:
                held = (*vars(self).values(), *self.stepping_parts)
                self.as_loaded = AsLoaded(x for x in held if isinstance(x, nn.Module))

        cls.__init__ = noting  # type: ignore[assignment, method-assign]

    @property
    def is_hooked(self) -> bool:
        """Whether a user has put a hook on any module, or replaced one or its `forward`."""
        return self.as_loaded.differs(self.stepping_parts)

    @property
    def stack_config(self) -> PreTrainedConfig:
        return self.stack.config.get_text_config()

    @property
    def early_stop_ids(self) -> Int[Tensor, " token"] | None:
        """The tokens that are barred before a prompt's `min_frames`."""
        return None

    @property
    def ordinary_ids(self) -> Sequence[Sequence[int]]:
        """For each codebook, ids that make a sound, for the checks to use. Control tokens sit at the ends."""
        return [range(size // 4, size // 2 + 1) for size in self.codebook_sizes]

    @property
    def stepping_parts(self) -> Sequence[nn.Module]:
        """The modules that run at every step."""
        return self.stack, self.head

    @property
    def device(self) -> torch.device:
        return self.stack.device

    @property
    def dtype(self) -> torch.dtype:
        return self.stack.dtype

    @property
    @abstractmethod
    def sampling(self) -> Sampling: ...

    @abstractmethod
    def prompt(self, text: str) -> Prompt: ...

    def prompt_as_loaded(self, text: str) -> Prompt:
        """For the engine's own business, which must fire no hook of the user's."""
        with self.as_loaded.restored():
            return self.prompt(text)

    @abstractmethod
    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        """The stack's inputs for frames `offset`, `offset` + 1 and so on."""

    def logits(self, hidden: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows token"]:
        """Codebook 0's logits, from the stack's normalised output."""
        return self.head(self.head_norm(hidden) if self.head_norm else hidden)

    def next_logits(self, hidden: Float[Tensor, "item width"]) -> Float[Tensor, "item token"]:
        """The same for a step. The head is given a position axis, as under transformers' `generate`."""
        return self.logits(hidden[:, None])[:, 0]

    def next_frame(
        self, hidden: Float[Tensor, "item width"], draw: Draw, prompts: Sequence[Prompt]
    ) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        """Each row's next frame, and whether the row stops instead."""
        token = draw.first(self.next_logits(hidden))
        return token[:, None], torch.isin(token, self.stop_ids)

    @abstractmethod
    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"] | str:
        """The audio of the generated frames alone, or their text if the model does not speak."""

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self.blocks)} blocks, {self.dtype}, on {self.device}>"


def autoregressive(model: Model) -> Backbone:
    if not isinstance(model, Model):
        raise UserError(f"The model must be one that mi.load returned, not a {type(model).__name__}.")
    if not isinstance(model, Backbone):
        raise UserError(
            f"{model.name} makes a whole utterance at once, so it has no frames to generate, capture "
            "or patch. Use mi.speak, or a study with the behavior analysis."
        )
    return model
