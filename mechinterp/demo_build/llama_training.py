"""The Llama, the optimisers, the curriculum and the loop that train every bundled model."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from rich.progress import Progress
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from mechinterp.backbones.demo.lexicon import MAX_WORDS, STOP, Lexicon

# The loss on a new batch, given its words an utterance and its number of utterances.
BatchLoss = Callable[[int, int, np.random.Generator], Float[Tensor, ""]]


class Schedule(NamedTuple):
    growing_steps: int  # while the texts grow, since alignment is learnt on short ones first
    finishing_steps: int  # while the learning rate falls to zero
    words_a_step: int
    usual_share: float = 0.7  # of steps, whose texts stay within `usual_words`
    usual_words: int = 56

    @property
    def steps(self) -> int:
        return self.growing_steps + self.finishing_steps

    def rate_scale(self, step: int) -> float:
        return min((step + 1) / 100, 1, (self.steps - step) / self.finishing_steps)

    def batch_shape(self, step: int, rng: np.random.Generator) -> tuple[int, int]:
        """Words an utterance, and utterances."""
        limit = round(4 * (MAX_WORDS / 4) ** min(1, step / self.growing_steps))
        if rng.random() < self.usual_share:
            limit = min(limit, self.usual_words)
        length = int(rng.integers(max(1, limit // 16), limit + 1))
        return length, math.ceil(self.words_a_step / (length + 1) - 0.4)


def new_model(lexicon: Lexicon, **settings: Any) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=lexicon.vocab_size,
        hidden_size=128,
        intermediate_size=320,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=16_384,
        bos_token_id=None,
        eos_token_id=STOP,
        **settings,
    )
    return LlamaForCausalLM(config)


def new_optimisers(
    model: LlamaForCausalLM, muon: Callable[..., torch.optim.Optimizer], heads: Iterable[nn.Parameter] = ()
) -> list[torch.optim.Optimizer]:
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    norms = [p for p in model.parameters() if p.ndim == 1]
    groups = [
        {"params": [model.model.embed_tokens.weight], "lr": 0.02},
        {"params": [model.lm_head.weight, *norms, *heads], "lr": 0.003},
    ]
    return [
        muon(matrices, lr=0.008, weight_decay=0.02),
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]


def train(
    model: nn.Module,
    optimisers: list[torch.optim.Optimizer],
    batch_loss: BatchLoss,
    schedule: Schedule,
    steps: range,
    name: str,
) -> None:
    rng = np.random.default_rng(steps.start)
    with Progress() as progress:
        task = progress.add_task(name, total=len(steps))
        for step in steps:
            loss = batch_loss(*schedule.batch_shape(step, rng), rng)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimiser in optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = group.setdefault("peak_lr", group["lr"]) * schedule.rate_scale(step)
                optimiser.step()
                optimiser.zero_grad()
            progress.update(task, advance=1, description=f"{name}, loss {loss.item():.3f}")
