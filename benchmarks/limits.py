"""What this machine could do at best, to set beside a missed target."""

from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCTC

from benchmarks.harness import measured
from mechinterp.accel.linear import fast_linear


@cache
def bandwidth(device="cpu"):
    """Bytes a second, as a plain read of a large array achieves."""
    values = torch.ones(2**30 if device == "cuda" else 2**27, device=device)
    return values.nbytes / measured(values.sum, 10).seconds


@cache
def product_rate():
    """Float32 operations a second, in one large product with the fastest kernel that we have."""
    layer, x = torch.nn.Linear(2048, 2048), torch.randn(2048, 2048)
    with fast_linear(layer, pack=True):
        return 2 * 2048**3 / measured(lambda: layer(x), 20).seconds


def hearing_floor(judge, audio_seconds):
    """Seconds for the recogniser's products alone, counted on short clips, where attention is least."""
    model = AutoModelForCTC.from_pretrained(judge)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 4 * 16_000))
    return counter.get_total_flops() / 4 * audio_seconds / product_rate()


def decoding_floor(model, lengths):
    """Seconds to read the weights once a step, or to multiply by them once a frame, whichever is more."""
    weights = sum(weight.numel() for part in (*model.blocks, model.head) for weight in part.parameters())
    return max(max(lengths) * 4 * weights / bandwidth(), sum(lengths) * 2 * weights / product_rate())
