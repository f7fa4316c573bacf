"""A backbone whose count sits in one known coordinate, for patching to find or to rule out."""

import torch
import transformers as tf

import mechinterp as mi
from mechinterp.backbones.protocol import Backbone
from mechinterp.stimuli.core import CARRIERS

WIDTH, FRAMES = 32, 6
UNIT, COUNT, CARRIER = 0, 1, slice(2, 8)  # coordinates; the rest hold noise
ITEMS = {item.text: item for item in mi.items()}
TEMPLATES = list(CARRIERS)


class Counter(Backbone):
    """Its blocks pass the states on unchanged. Each frame reads a count and a carrier from them, and
    the text that comes out follows the frames.

    `source` says where the count is read: "used" (the coordinate), "unused" (the prompt, so the
    coordinate is only a copy), "upward" (the larger of the two),
    "deaf" (as unused, and the carrier too), or "noisy" (as unused, and
    any change of the coordinate scrambles it).
    """

    architecture, revision, codebook_sizes, sampling = "counter", "0", (200, 6), mi.Sampling()

    def __init__(self, source, device, dtype):
        config = tf.LlamaConfig(
            vocab_size=4, hidden_size=WIDTH, intermediate_size=4, num_hidden_layers=4, num_attention_heads=2
        )
        self.stack, self.source = tf.LlamaModel(config).eval().requires_grad_(False).to(dtype), source
        self.blocks, self.head = self.stack.layers, torch.nn.Identity()
        for block in self.blocks:
            block.self_attn.o_proj.weight.zero_()
            block.mlp.down_proj.weight.zero_()

    def prompt(self, text):
        item = ITEMS[text]
        carrier = TEMPLATES.index(item.template) if item.template in TEMPLATES else 1
        state = 0.02 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(sum(text.encode())))
        state[UNIT], state[COUNT] = 8, torch.tensor(item.k).log2()
        state[CARRIER] += torch.eye(6)[carrier]
        return mi.Prompt(state.to(self.dtype).expand(2, -1), [0], [(0, len(text))], state=(item.k, carrier))

    def embed(self, frames, offset, prompts):
        return torch.stack([prompt.embeds[:1] for prompt in prompts]).expand(-1, frames.shape[1], -1)

    def next_frame(self, hidden, draw, prompts):
        states = 8 * hidden.float() / hidden[:, UNIT, None].float()  # undo the final norm
        asked, carrier = torch.tensor([prompt.state for prompt in prompts]).T
        count = 2 ** states[:, COUNT] if self.source == "used" else asked.float()
        if self.source == "upward":
            count = torch.maximum(count, 2 ** states[:, COUNT])
        if self.source == "noisy":
            count = count * (1 + 0.9 * torch.sin(40 * (states[:, COUNT] - count.log2()) * (1 + carrier)))
        if self.source != "deaf":
            carrier = states[:, CARRIER].argmax(1)
        frame = torch.stack(
            [draw.first(-2 * (torch.arange(200) - count[:, None].clamp(1, 199)) ** 2), carrier], 1
        )
        return frame, torch.full((len(frame),), draw.step == FRAMES)

    def decode(self, frames, prompt, hidden=None):
        count, carrier = frames.median(0).values.tolist()
        carrier = CARRIERS[TEMPLATES[carrier]]
        return " ".join([carrier.prefix, *[carrier.target] * count, carrier.suffix])
