"""`text:`, any transformers causal language model. Its frames are text tokens."""

import copy
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.accel.agreement import relative_error
from mechinterp.backbones.causal_lm import CausalLmBackbone, around_text, load_tokenizer, shipped_sampling
from mechinterp.backbones.protocol import Prompt
from mechinterp.errors import UserError
from mechinterp.sampling import Sampling

_HEAD_TOLERANCE = 0.02
_INSTRUCTION = "Repeat this text exactly, word for word, and write nothing else:\n"
_EXAMPLES = ("A boat drifted past the old mill.", "We will meet at noon, if the train is on time.")


class TextBackbone(CausalLmBackbone):
    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(source, device, dtype)
        self.tokenizer = load_tokenizer(source)
        self.architecture = self.lm.config.model_type
        stops = self.lm.generation_config.eos_token_id
        self.stop_ids = torch.tensor([] if stops is None else stops, device=device).long().ravel()
        self._before, self._after, self._add_special_tokens = "", "", True
        self._check_head(source)

    def _check_head(self, source: str) -> None:
        ids = [token % self.codebook_sizes[0] for token in (5, 3, 8, 2)]
        theirs = self.lm(torch.tensor([ids], device=self.device), use_cache=False).logits
        ours = self.logits(self.stack(inputs_embeds=self.embed_ids(ids)[None], use_cache=False)[0])
        if not theirs.isfinite().all() or not theirs.any():
            raise UserError(f"{source!r} gives logits that are NaN, infinite or all zero. Check its weights.")
        if relative_error(ours, theirs) > _HEAD_TOLERANCE:
            raise UserError(
                f"{source!r} ({self.architecture}) does something between its embeddings, blocks "
                "and head that the text family does not reproduce."
            )

    @property
    def sampling(self) -> Sampling:
        return shipped_sampling(self.lm.generation_config, self.name)

    def prompt(self, text: str) -> Prompt:
        return self.tokenised_prompt(
            self.tokenizer, self._before, text, self._after, self._add_special_tokens
        )

    def logits(self, hidden: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows token"]:
        config, logits = self.lm.config.get_text_config(), self.head(hidden)
        if scale := getattr(config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if scale := getattr(config, "logits_scaling", None):  # Granite
            logits = logits / scale
        if cap := getattr(config, "final_logit_softcapping", None):  # Gemma 2
            logits = cap * torch.tanh(logits / cap)
        return logits

    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> str:
        return self.tokenizer.decode(frames[:, 0].tolist(), skip_special_tokens=True)

    def reader(self) -> Self:
        """The same weights behind a read-this-back prompt, with two worked examples."""
        reader = copy.copy(self)
        if self.tokenizer.chat_template:
            messages = []
            for example in _EXAMPLES:
                messages.append({"role": "user", "content": _INSTRUCTION + example})
                messages.append({"role": "assistant", "content": example})
            messages.append({"role": "user", "content": _INSTRUCTION + "{text}"})
            reader._before, reader._after = around_text(
                self.tokenizer, messages, add_generation_prompt=True, enable_thinking=False
            )
            reader._add_special_tokens = False
            return reader
        shown = "".join(f"Text: {example}\nCopy: {example}\n" for example in _EXAMPLES)
        reader._before, reader._after = f"{shown}Text: ", "\nCopy:"
        # A base model never ends its turn, so the end of the line does.
        pieces = self.tokenizer.batch_decode([[i] for i in range(len(self.tokenizer))])
        line_ends = [i for i, piece in enumerate(pieces) if "\n" in piece]
        reader.stop_ids = torch.cat([self.stop_ids, self.stop_ids.new_tensor(line_ends)])
        return reader
