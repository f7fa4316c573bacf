"""The count-patching experiment's donors, directions and conditions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechinterp.analysis.directions import fit_directions, two_class_accuracy
from mechinterp.engine.edits import moved_toward, orthonormal, patch
from mechinterp.engine.hooks import Edit
from mechinterp.engine.points import checked_layers
from mechinterp.engine.sites import Sites
from mechinterp.engine.teacher import teacher_force
from mechinterp.errors import UserError
from mechinterp.experiments.patching.settings import Patching
from mechinterp.experiments.patching.shifts import BASELINE
from mechinterp.experiments.patching.verdict import CROSS_K, SELF
from mechinterp.runs.conditions import Condition
from mechinterp.runs.paired import PairedTakes
from mechinterp.runs.run import Run
from mechinterp.stimuli import CONTROL, REPEATED, Item, items_of

_WINDOW_S, _TEXT_WINDOW = 2.56, 16
_LOW_K, _MIDDLE_K, _HIGH_K = 8, 16, 32
_RE_ROLL = 100  # added to the seed
_PAPER_UNRELATED = [("s1", 16), ("s4", 8), ("s1", 8)]  # for the receivers' templates in turn
Directions = Float[np.ndarray, "rank width"]


def patchable_items(run: Run) -> list[Item]:
    """Core items, whether or not the study chose them, and the study's own."""
    return [*items_of("core"), *run.own_items]


def item_among(items: Sequence[Item], family: str, template: str, k: int) -> Item:
    for item in (item for item in items if (item.family, item.template, item.k) == (family, template, k)):
        return item
    raise UserError(
        f"Patching needs a {family} item of template {template!r} with k = {k}, and there is none."
    )


class Design:
    def __init__(self, paired: PairedTakes, settings: Patching) -> None:
        self.paired, self.settings, model = paired, settings, paired.model
        self.method, depth, self._items = paired.work.method, len(model.blocks), patchable_items(paired.work)
        chosen = settings.layers or [depth // 4, depth // 2, 3 * depth // 4]
        self.layers = sorted(set(checked_layers(model, chosen)))
        self.central = self.layers[len(self.layers) // 2]
        default = (0, round(_WINDOW_S * model.frame_rate) if model.frame_rate else _TEXT_WINDOW)
        self.window = range(*(settings.frames or default))
        self.receivers = [
            (self.item(REPEATED, template, k), seed)
            for template in settings.templates
            for k in settings.counts
            for seed in settings.seeds
        ]
        for item, _ in self.receivers:  # a missing donor is named before any work
            self.cross_k_donors(item), self.other_donors(item, 0)
        self._means, self.count_directions = cache(self._window_means), cache(self._count_directions)
        self._carrier = cache(self._fit_carrier)

    def items(self, family: str, template: str | None = None) -> list[Item]:
        return [item for item in self._items if item.family == family and template in (None, item.template)]

    def item(self, family: str, template: str, k: int) -> Item:
        return item_among(self._items, family, template, k)

    def _states(
        self, item: Item, seed: int, layers: Sequence[int], frames: int | None
    ) -> Float[np.ndarray, "layer frame width"]:
        """A free take's block outputs, for its first `frames` frames or all of them."""
        (take,) = self.paired.free([(item, seed)])
        (capture,) = teacher_force(self.paired.model, [replace(take, frames=take.frames[:frames])], layers)
        return capture.hidden.float().cpu().numpy()

    def _next_template(self, template: str) -> str:
        templates = self.settings.templates
        return templates[(templates.index(template) + 1) % len(templates)]

    def cross_k_donors(self, item: Item) -> list[Item]:
        counts = [k for k in (_LOW_K, _HIGH_K, _MIDDLE_K) if k != item.k][:2]
        return [self.item(REPEATED, item.template, k) for k in counts]

    def other_donors(self, item: Item, seed: int) -> dict[str, tuple[Item, int]]:
        """Our unrelated donor has the receiver's count. The paper's carry counts of their own."""
        unrelated = self.item(REPEATED, self._next_template(item.template), item.k)
        if self.method.sentence_donors:
            place = self.settings.templates.index(item.template) % len(_PAPER_UNRELATED)
            unrelated = self.item("sentence_rep", *_PAPER_UNRELATED[place])
        control = self.item(CONTROL, item.template, item.k)
        return {
            "control": (control, seed),
            "re-roll": (item, seed + _RE_ROLL),
            "unrelated": (unrelated, seed),
        }

    def _window_means(self, template: str) -> tuple[list[int], Float[np.ndarray, "item layer width"]]:
        """Each repeated item's k, and its mean state: in the patched window, or late as in the paper."""
        items = [item for item in self.items(REPEATED, template) if item.k >= 2]
        seed, late, counts, means = self.settings.seeds[0], self.method.late_direction, [], []
        self.paired.free((item, seed) for item in items)
        for item in items:
            states = self._states(item, seed, self.layers, None if late else self.window.stop)
            part = states[:, -max(4, states.shape[1] // 3) if late else self.window.start :]
            if part.size:
                counts.append(item.k)
                means.append(part.mean(1))
        if len(counts) < 2:
            raise UserError(f"Too few takes of template {template} reach frame {self.window.start}.")
        return counts, np.array(means)

    def _count_directions(self, template: str, layer: int) -> Directions:
        own_set = self.items(REPEATED, template)[0].set
        templates = sorted({item.template for item in self.items(REPEATED) if item.set == own_set})
        fitted = [self._means(t) for t in templates if self.method.late_direction or t != template]
        features = np.concatenate([means for _, means in fitted])[:, self.layers.index(layer)]
        return fit_directions(
            features, np.log2([k for counts, _ in fitted for k in counts]), self.settings.rank
        )

    def _fit_carrier(self, template: str) -> tuple[Directions, float]:
        own, other = (
            self._means(t)[1][:, self.layers.index(self.central)]
            for t in (template, self._next_template(template))
        )
        features, labels = np.concatenate([own, other]), np.repeat([0.0, 1.0], [len(own), len(other)])
        return fit_directions(features, labels, self.settings.rank), two_class_accuracy(features, labels)

    def carrier_accuracy(self) -> float:
        return min(self._carrier(template)[1] for template in self.settings.templates)

    def donor_states(
        self, donor: Item, seed: int, layer: int, window: range
    ) -> Float[np.ndarray, "frame width"]:
        return self._states(donor, seed, [layer], window.stop)[0]

    def patched(
        self, kind: str, donor: Item, states: np.ndarray, layer: int, window: range,
        directions: Directions | None, dose: float = 1.0, scale: float = 1.0,
    ) -> Condition:  # fmt: skip
        """A donor that ends inside the window patches what it can, and is flagged."""
        frames = range(window.start, min(window.stop, len(states)))
        columns = {"layer": layer, "dose": dose, "donor_k": donor.k, "donor_text": donor.text}
        edits = [patch(layer, frames, states, directions, dose * scale)] if frames else []
        return Condition(kind, edits=edits, columns=columns | {"donor_short": frames != window})

    def baseline_and_self(self, item: Item) -> list[Condition]:
        """The self donor is the baseline's own row, read in the very pass that is patched."""
        basis = orthonormal(self.count_directions(item.template, self.central))
        latest: list[Tensor] = []
        columns: dict[str, Any] = {"layer": self.central}

        def remember(states: Tensor, sites: Sites) -> Tensor:
            latest[:] = [states]
            return states

        def write(states: Tensor, sites: Sites) -> Tensor:
            written = moved_toward(states, latest[0], basis)
            columns["largest_write"] = max(
                columns.get("largest_write", 0.0), float((written - states).abs().max())
            )
            return written

        return [
            Condition(BASELINE, edits=[Edit(self.central, self.window, remember)]),
            Condition(SELF, edits=[Edit(self.central, self.window, write)], columns=columns),
        ]

    def control_conditions(self, item: Item, seed: int) -> list[Condition]:
        """The count, carrier and random directions at each dose, all scaled to the count's write."""
        layer, window = self.central, self.window
        own, count = self.donor_states(item, seed, layer, window), self.count_directions(item.template, layer)
        rng = np.random.default_rng([abs(seed), item.k, *item.template.encode()])
        random = orthonormal(rng.standard_normal(count.shape)).numpy()
        cross = [
            (donor, self.donor_states(donor, seed, layer, window)) for donor in self.cross_k_donors(item)
        ]
        other = self.item(REPEATED, self._next_template(item.template), item.k)
        choices = {
            "count": (count, cross),
            "carrier": (
                self._carrier(item.template)[0],
                [(other, self.donor_states(other, seed, layer, window))],
            ),
            "random": (random, cross),
        }

        def usual_write(directions: Directions, donors: list[tuple[Item, np.ndarray]]) -> float:
            gaps = np.concatenate(
                [(states[: len(own)] - own[: len(states)])[window.start :] for _, states in donors]
            )
            return float(np.median(np.linalg.norm(gaps @ directions.T, axis=1))) if len(gaps) else 0.0

        sizes = {kind: usual_write(*choice) for kind, choice in choices.items()}
        conditions = [
            self.patched(
                kind, donor, states, layer, window, directions, dose, sizes["count"] / (sizes[kind] or np.inf)
            )
            for kind, (directions, donors) in choices.items()
            for dose in self.settings.doses
            for donor, states in donors
        ]
        return [
            *conditions,
            self._count_patch("re-roll", item, *self.other_donors(item, seed)["re-roll"], layer),
        ]

    def _count_patch(self, kind: str, item: Item, donor: Item, seed: int, layer: int) -> Condition:
        states = self.donor_states(donor, seed, layer, self.window)
        return self.patched(
            kind, donor, states, layer, self.window, self.count_directions(item.template, layer)
        )

    def main_conditions(self, item: Item, seed: int) -> list[Condition]:
        """The re-roll donor is not here: the positive control, which runs first, needs it."""
        others = {kind: donor for kind, donor in self.other_donors(item, seed).items() if kind != "re-roll"}
        return [
            *(
                self._count_patch(CROSS_K, item, d, seed, layer)
                for layer in self.layers
                for d in self.cross_k_donors(item)
            ),
            *(self._count_patch(kind, item, *donor, self.central) for kind, donor in others.items()),
        ]
