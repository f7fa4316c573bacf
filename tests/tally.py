"""A backbone that says a run copy by copy, and leaves it by a planted clock, a planted counter, or both."""

import re

import torch
import transformers as tf

import mechinterp as mi
from mechinterp.backbones.protocol import Backbone
from tests.counter import ITEMS

WIDTH, LARGE, FAINT = 16, 1000.0, 1e-5
OPENING, FIRST_HALF, SECOND_HALF, LEAVE, STOP = range(5)  # tokens, and the coordinates that mark them
UNIT, SINK, SAID, TIME, ASKED, START = range(5, 11)


class Tally(Backbone):
    """`source` is the clock's share. Its time is added to the input, and its count is summed by attention."""

    architecture, revision, codebook_sizes, sampling, refills = "tally", "0", (5,), mi.Sampling(), True

    def __init__(self, source, device, dtype):
        config = tf.LlamaConfig(
            vocab_size=4, hidden_size=WIDTH, intermediate_size=4, num_hidden_layers=2, num_attention_heads=1,
            rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        )  # fmt: skip
        self.stack, self.clock = tf.LlamaModel(config).eval().requires_grad_(False), float(source)
        self.blocks, self.head, self.stop_ids = self.stack.layers, torch.nn.Identity(), torch.tensor([STOP])
        for layer in self.stack.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.zero_()
        # The first position takes all but a faint, equal share of the attention, so each copy adds the same.
        attention, scale = self.blocks[0].self_attn, LARGE / WIDTH**0.5
        attention.q_proj.weight[7, UNIT], attention.k_proj.weight[7, SINK] = (
            1,
            -scale * torch.tensor(FAINT).log(),
        )
        attention.v_proj.weight[0, SECOND_HALF], attention.o_proj.weight[SAID, 0] = scale, 1 / FAINT

    def _states(self, item, *shape):
        states = torch.zeros(*shape, WIDTH)
        states[..., UNIT], states[..., ASKED] = LARGE, item.k
        return states

    def prompt(self, text):
        spans = [word.span() for word in re.finditer(r"\w+", text)]
        states = self._states(item := ITEMS[text], len(spans) + 2)
        states[0, SINK] = states[-1, START] = 1
        return mi.Prompt(states, range(1, len(spans) + 1), spans, state=item)

    def embed(self, frames, offset, prompts):
        states = torch.stack([self._states(prompt.state, frames.shape[1]) for prompt in prompts])
        states[..., TIME] = (offset + torch.arange(frames.shape[1])) / 2
        return states.scatter(2, frames, 1.0)

    def logits(self, hidden):
        x = (LARGE * hidden / hidden[..., UNIT, None]).unbind(-1)
        past_the_end = 4 * (self.clock * x[TIME] + (1 - self.clock) * x[SAID] - x[ASKED] + 0.5)
        after_a_copy = 200 * x[SECOND_HALF]
        each = x[START], x[OPENING], x[FIRST_HALF], 0 * x[LEAVE], x[LEAVE]
        choice = [
            0 * past_the_end,
            after_a_copy - past_the_end,
            0 * past_the_end,
            after_a_copy + past_the_end,
        ]
        return 200 * torch.stack(each, -1) + torch.stack([*choice, choice[0]], -1)

    def decode(self, frames, prompt, hidden=None):
        word = prompt.state.target
        return "".join(["so", f" {word[0]}", word[1:], " then", ""][token] for token in frames[:, 0])
