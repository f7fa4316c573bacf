"""A judge from its name."""

import torch
from transformers import AutoConfig

from mechinterp.checkpoints.loading import loading
from mechinterp.judge.ctc import CtcRecogniser
from mechinterp.judge.records import Judge
from mechinterp.judge.whisper import WhisperRecogniser


def load_judge(name: str, device: str | torch.device | None = None) -> Judge:
    """Any transformers CTC model or Whisper, by Hub id or folder."""
    with loading(name):
        kind = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
    return (WhisperRecogniser if kind == "whisper" else CtcRecogniser)(name, device)
