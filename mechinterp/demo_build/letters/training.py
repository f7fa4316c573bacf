"""Train the Llama of `demo-letters`."""

from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from mechinterp.backbones.demo.lexicon import Lexicon
from mechinterp.demo_build.letters.muon import Muon
from mechinterp.demo_build.letters.speech import paced_batch
from mechinterp.demo_build.llama_training import Schedule, new_model, new_optimisers, train

SCHEDULE = Schedule(growing_steps=6000, finishing_steps=3250, words_a_step=64, usual_share=0.85)
_STEPS_A_CHECKPOINT = 250
_ROPE = {"rope_type": "default", "rope_theta": 500_000.0}  # Llama 3's: a word and its sound lie far apart
_HINT_WEIGHT = 0.3
_MIDDLE = 2  # blocks


def _cross_entropy(
    logits: Float[Tensor, "item position choice"], labels: Int[Tensor, "item position"]
) -> Float[Tensor, ""]:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Learner(nn.Module):
    """The Llama, with three linear heads that name words and are thrown away after training.

    Only a word's first codes depend on the text, so codes alone teach alignment slowly. The heads ask
    at every frame. They name words, never a position or a count.
    """

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__()
        self.lexicon, self.llama = lexicon, new_model(lexicon, rope_parameters=_ROPE)
        width, choices = self.llama.config.hidden_size, len(lexicon.renditions) + 1
        self.heads = nn.ModuleList(nn.Linear(width, choices, bias=False) for _ in range(3))

    def forward(self, length: int, rows: int, rng: np.random.Generator) -> Float[Tensor, ""]:
        batch = paced_batch(self.lexicon, length, rows, rng)
        output = self.llama(batch.ids, labels=batch.labels, use_cache=False, output_hidden_states=True)
        middle, last = output.hidden_states[_MIDDLE], output.hidden_states[-1]
        middle = nn.functional.rms_norm(middle, middle.shape[-1:])
        asked = (middle, batch.previous_word), (middle, batch.current_word), (last, batch.next_word)
        hints = (_cross_entropy(head(x), words) for head, (x, words) in zip(self.heads, asked, strict=True))
        return output.loss + _HINT_WEIGHT * sum(hints)


def train_model(lexicon: Lexicon, checkpoint: Path) -> LlamaForCausalLM:
    """Goes on from `checkpoint` if it exists, to the same weights as an unbroken run."""
    torch.manual_seed(0)
    learner = Learner(lexicon)
    optimisers = new_optimisers(learner.llama, Muon, learner.heads.parameters())
    parts: list[nn.Module | torch.optim.Optimizer] = [learner, *optimisers]
    done = 0
    if checkpoint.exists():
        done, states = torch.load(checkpoint)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    for start in range(done, SCHEDULE.steps, _STEPS_A_CHECKPOINT):
        steps = range(start, min(start + _STEPS_A_CHECKPOINT, SCHEDULE.steps))
        train(learner, optimisers, learner, SCHEDULE, steps, f"Steps to {steps.stop} of {SCHEDULE.steps}")
        partial = checkpoint.with_suffix(".partial")
        torch.save((steps.stop, [part.state_dict() for part in parts]), partial)
        partial.replace(checkpoint)
    return learner.llama
