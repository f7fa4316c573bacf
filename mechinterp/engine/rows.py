"""One take in the making: its job, its frames, what the model remembers of them, and its controller."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.engine import batching
from mechinterp.engine.control import Chooser, Controller, Frame, GiveUpError, Rewind, as_controller
from mechinterp.errors import UserError
from mechinterp.take import Forgetting, Piece, Take


@dataclass(frozen=True)
class Job:
    id: str
    text: str
    seed: int
    max_frames: int
    controller: Controller | Chooser | None = None


class Row:
    """`heads` are those that its batch watches."""

    def __init__(
        self, model: Backbone, place: int, job: Job, prompt: Prompt, heads: list[tuple[int, int]]
    ) -> None:
        self.place, self.job, self.prompt = place, job, prompt  # `place` is among the call's jobs
        self._sizes, self.room = model.codebook_sizes, batching.frames_of_room(model, prompt)
        self.frames: list[Frame] = []
        self.remembered: list[Frame] = []  # the same, but for those that a rewind took out
        self.step = 0  # the remembered frame that it predicts next
        self.redraws, self.forgettings = 0, list[Forgetting]()
        self.done, self._hit_cap, self._gave_up = False, False, ""
        self.controller = controller = None if job.controller is None else as_controller(job.controller)
        self.changes_logits = controller is not None and type(controller).logits is not Controller.logits
        self.text_end = 0  # the positions whose attention it needs
        if controller:
            controller.start(job.text, prompt)
        if controller and len(controller.heads):
            own = np.array([heads.index((block, head)) for block, head in controller.heads])
            self._watched = np.ix_(own, np.array(prompt.text_positions, int))
            self.text_end = max(prompt.text_positions, default=0) + 1

    @property
    def is_rereading(self) -> bool:
        """After a rewind, until the model has caught up with the take. What it draws meanwhile is unused."""
        return self.step < len(self.remembered)

    def attend(self, weights: Float[np.ndarray, "head position"]) -> None:
        if self.controller and self.text_end and not self.done:
            try:
                self.controller.attend(self.step, weights[self._watched])
            except GiveUpError as reason:
                self._gave_up = _worded(reason)

    def logits(self, logits: Float[Tensor, " token"]) -> Float[Tensor, " token"]:
        if not self.controller or self.done or self.is_rereading:
            return logits
        try:
            changed = self.controller.logits(logits)
        except GiveUpError as reason:
            changed, self._gave_up = logits, _worded(reason)
        if not isinstance(changed, Tensor) or changed.shape != logits.shape:
            raise UserError(f"A controller's logits must return a tensor of shape {tuple(logits.shape)}.")
        return changed

    def settle(self, drawn: Frame | None, redraws: int) -> bool:
        """Take the step's frame, or the controller's choice. True if the cache must go back to `step`."""
        if self._gave_up or self.is_rereading:
            self.done = bool(self._gave_up)
            return False
        try:
            choice = self.controller.choose(self.frames, drawn) if self.controller else drawn
        except GiveUpError as reason:
            choice, self._gave_up = None, _worded(reason)
        self.redraws, self.done = redraws, choice is None
        if choice is None:
            return False
        frame = choice.frame if isinstance(choice, Rewind) else choice
        self.frames.append(frame if frame is drawn else self._checked(frame))
        self.remembered.append(self.frames[-1])
        if isinstance(choice, Rewind):
            self._forget(choice.forget)
        self.done = self._hit_cap = (
            len(self.frames) == self.job.max_frames or len(self.remembered) == self.room
        )
        return isinstance(choice, Rewind) and not self.done

    def _checked(self, frame: Any) -> Frame:
        codes = np.atleast_1d(frame.cpu() if hasattr(frame, "cpu") else frame).tolist()
        if len(codes) != len(self._sizes) or not all(
            isinstance(code, Integral) and 0 <= int(code) < size
            for code, size in zip(codes, self._sizes, strict=True)
        ):
            raise UserError(
                f"A controller chose the frame {frame!r}. A frame is a list of {len(self._sizes)} codes, "
                f"the first from 0 to {self._sizes[0] - 1}."
            )
        return codes

    def _forget(self, frames: range) -> None:
        count = len(self.remembered)
        within = isinstance(frames, range) and frames.step == 1 and 0 <= frames.start < frames.stop <= count
        if not within or len(frames) == count:
            raise UserError(
                f"A rewind must forget some but not all of the {count} frames that the model remembers, "
                f"as a range, not {frames!r}."
            )
        del self.remembered[frames.start : frames.stop]
        self.forgettings.append(Forgetting(len(self.frames), frames.start, frames.stop))
        self.step = min(frames.start, len(self.remembered) - 1)  # the last frame is always read next

    def take(self, not_finite: bool) -> Take:
        job, frames = self.job, [] if not_finite else self.frames
        codes = np.array(frames, np.int64).reshape(-1, len(self._sizes))
        return Take(
            job.id,
            job.text,
            codes[:, 0] if len(self._sizes) == 1 else codes,
            job.seed,
            self._hit_cap and not not_finite,
            redraws=self.redraws,
            not_finite=not_finite,
            pieces=[Piece(job.text, len(frames), tuple(self.forgettings))]
            if frames and self.forgettings
            else (),
            gave_up=self._gave_up,
        )


def _worded(reason: GiveUpError) -> str:
    return str(reason) or "its controller gave up"
