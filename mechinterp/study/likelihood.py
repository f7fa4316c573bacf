"""Each word item's likelihood under an independent language model."""

from collections.abc import Iterable
from typing import cast

import pandas as pd
import torch

from mechinterp.backbones.registry import load
from mechinterp.backbones.text import TextBackbone
from mechinterp.accel.linear import fast_linear
from mechinterp.stimuli import CONTROL, REPEATED, Item


def language_model(source: str, device: str | None) -> TextBackbone:
    return cast(TextBackbone, load(f"text:{source}", device, "float32"))


def cross_entropies(model: TextBackbone, items: Iterable[Item]) -> pd.DataFrame:
    """Mean cross-entropy in nats over the second to the last token of each raw text."""
    rows = []
    with fast_linear(model.lm):
        for item in items:
            if item.set in ("core", "custom") and item.family in (REPEATED, CONTROL):
                tokens = model.tokenizer(item.text, add_special_tokens=False)["input_ids"]
                ids = torch.tensor(tokens, device=model.device)
                logits = model.lm(ids[None], use_cache=False).logits[0]
                loss = torch.nn.functional.cross_entropy(logits[:-1], ids[1:])
                rows.append((item.template, item.k, item.family, float(loss)))
    return pd.DataFrame(rows, columns=["template", "k", "family", "cross_entropy"])
