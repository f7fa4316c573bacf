"""The count-patching experiment's donors, directions and conditions."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechinterp.analysis.directions import fit_directions, two_class_accuracy
from mechinterp.engine.edits import moved_toward, orthonormal
from mechinterp.engine.hooks import Edit
from mechinterp.engine.sites import Sites
from mechinterp.errors import UserError
from mechinterp.experiments.patching.placing import placing_of
from mechinterp.experiments.patching.settings import Patching
from mechinterp.experiments.patching.shifts import BASELINE, WHOLE_STATE
from mechinterp.experiments.patching.site import Site
from mechinterp.experiments.patching.site_states import ByLayer, Directions, states_at_site
from mechinterp.experiments.patching.verdict import CROSS_K, SELF
from mechinterp.runs.conditions import Condition
from mechinterp.runs.paired import PairedTakes
from mechinterp.runs.run import Run
from mechinterp.stimuli import CONTROL, REPEATED, Item, items_of

_LOW_K, _MIDDLE_K, _HIGH_K = 8, 16, 32
_RE_ROLL = 100  # added to the seed
_PAPER_UNRELATED = [("s1", 16), ("s4", 8), ("s1", 8)]  # for the receivers' templates in turn
Along = Callable[[int], Directions]  # for each block
Donor = tuple[Item, ByLayer]  # with its states, row for row with the receiver's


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
        self.paired, self.settings = paired, settings
        self.method, self._items = paired.work.method, patchable_items(paired.work)
        self.placing = placing_of(paired.model, settings)
        self.central, self._states = self.placing.central, states_at_site(paired, self.placing)
        self.receivers = [
            (self.item(REPEATED, template, k), seed)
            for template in settings.templates
            for k in settings.counts
            for seed in settings.seeds
        ]
        for item, _ in self.receivers:  # a missing donor is named before any work
            self.cross_k_donors(item), self.other_donors(item, 0)
        self._means, self.count_directions = cache(self._mean_states), cache(self._count_directions)
        self._carrier = cache(self._fit_carrier)

    def items(self, family: str, template: str | None = None) -> list[Item]:
        return [item for item in self._items if item.family == family and template in (None, item.template)]

    def item(self, family: str, template: str, k: int) -> Item:
        return item_among(self._items, family, template, k)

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

    def _mean_states(self, template: str) -> tuple[list[int], Float[np.ndarray, "item layer width"]]:
        """Each repeated item's k, and its mean state."""
        items = [item for item in self.items(REPEATED, template) if item.k >= 2]
        parts = zip(items, self._states.to_fit(items, self.settings.seeds[0]), strict=True)
        reached = [(item.k, part.mean(1)) for item, part in parts if part.size]
        if len(reached) < 2:
            raise UserError(f"Too few takes of template {template} reach the patching frames.")
        return [k for k, _ in reached], np.array([mean for _, mean in reached])

    def _count_directions(self, template: str, layer: int) -> Directions:
        own_set = self.items(REPEATED, template)[0].set
        templates = sorted({item.template for item in self.items(REPEATED) if item.set == own_set})
        fitted = [self._means(t) for t in templates if self.method.late_direction or t != template]
        features = np.concatenate([means for _, means in fitted])[:, self.placing.layers.index(layer)]
        return fit_directions(
            features, np.log2([k for counts, _ in fitted for k in counts]), self.settings.rank
        )

    def _fit_carrier(self, template: str, layer: int) -> tuple[Directions, float]:
        own, other = (
            self._means(t)[1][:, self.placing.layers.index(layer)]
            for t in (template, self._next_template(template))
        )
        features, labels = np.concatenate([own, other]), np.repeat([0.0, 1.0], [len(own), len(other)])
        return fit_directions(features, labels, self.settings.rank), two_class_accuracy(features, labels)

    def carrier_accuracy(self) -> float:
        return min(self._carrier(t, x)[1] for t in self.settings.templates for x in self.central.layers)

    def along_count(self, item: Item) -> Along:
        return partial(self.count_directions, item.template)

    def _donor(self, item: Item, donor: Item, seed: int) -> Donor:
        return donor, self._states.given(item, donor, seed)

    def _patched(
        self, kind: str, item: Item, donor: Donor, site: Site, along: Along | None,
        dose: float = 1.0, scale: float = 1.0,
    ) -> Condition:  # fmt: skip
        """A donor that ends inside the window patches what it can, and is flagged."""
        giver, states = donor
        columns = {"layer": site.label, "dose": dose, "donor_k": giver.k, "donor_text": giver.text}
        edits = [
            edit
            for layer in site.layers
            for edit in self._states.edits(
                item, layer, states[layer], along(layer) if along else None, dose * scale
            )
        ]
        is_short = self._states.is_short(states[site.layers[0]])
        return Condition(kind, edits=edits, columns=columns | {"donor_short": is_short})

    def cross_k_conditions(
        self, item: Item, seed: int, sites: list[Site], along: Along | None
    ) -> list[Condition]:
        """Of some directions, or of the whole state."""
        donors = [self._donor(item, donor, seed) for donor in self.cross_k_donors(item)]
        kind = CROSS_K if along else WHOLE_STATE
        return [self._patched(kind, item, donor, site, along) for site in sites for donor in donors]

    def ceiling_conditions(self, item: Item, seed: int) -> list[Condition]:
        return self.cross_k_conditions(item, seed, [self.central], None)

    def baseline_and_self(self, item: Item) -> list[Condition]:
        """The self donor is the baseline's own row, read in the very pass that is patched."""
        site, latest = self.central, dict[int, Tensor]()
        bases = {layer: orthonormal(self.count_directions(item.template, layer)) for layer in site.layers}
        columns: dict[str, Any] = {"layer": site.label}

        def remember(layer: int, states: Tensor, sites: Sites) -> Tensor:
            latest[layer] = states.flatten(1)
            return states

        def write(layer: int, states: Tensor, sites: Sites) -> Tensor:
            written = moved_toward(states.flatten(1), latest[layer], bases[layer]).view(states.shape)
            columns["largest_write"] = max(
                columns.get("largest_write", 0.0), float((written - states).abs().max())
            )
            return written

        reading, writing = (
            [Edit(site.hook(layer), self._states.where, partial(change, layer)) for layer in site.layers]
            for change in (remember, write)
        )
        return [Condition(BASELINE, edits=reading), Condition(SELF, edits=writing, columns=columns)]

    def control_conditions(self, item: Item, seed: int, steering: bool = True) -> list[Condition]:
        """The count, carrier and random directions at each dose, all scaled to the count's write.

        Without `steering`, only what the gates need: the count and random directions, at dose 1.
        """
        site, own, count = self.central, self._states.given(item, item, seed), self.along_count(item)
        rng = np.random.default_rng([abs(seed), item.k, *item.template.encode()])
        random = {x: orthonormal(rng.standard_normal(count(x).shape)).numpy() for x in site.layers}
        cross = [self._donor(item, donor, seed) for donor in self.cross_k_donors(item)]
        other = self._donor(item, self.item(REPEATED, self._next_template(item.template), item.k), seed)
        choices: dict[str, tuple[Along, list[Donor]]] = {
            "count": (count, cross),
            "carrier": (lambda layer: self._carrier(item.template, layer)[0], [other]),
            "random": (random.__getitem__, cross),
        }
        if not steering:
            del choices["carrier"]

        def usual_write(along: Along, donors: list[Donor]) -> float:
            gaps = [
                (states[x][: len(own[x])] - own[x][: len(states[x])])[self._states.telling(item)] @ along(x).T
                for _, states in donors
                for x in site.layers
            ]
            lengths = np.linalg.norm(np.concatenate(gaps), axis=1)
            return float(np.median(lengths)) if len(lengths) else 0.0

        sizes = {kind: usual_write(*choice) for kind, choice in choices.items()}
        conditions = [
            self._patched(kind, item, donor, site, along, dose, sizes["count"] / (sizes[kind] or np.inf))
            for kind, (along, donors) in choices.items()
            for dose in (self.settings.doses if steering else [1.0])
            for donor in donors
        ]
        return [*conditions, self._count_patch("re-roll", item, seed)]

    def _count_patch(self, kind: str, item: Item, seed: int) -> Condition:
        donor = self._donor(item, *self.other_donors(item, seed)[kind])
        return self._patched(kind, item, donor, self.central, self.along_count(item))

    def main_conditions(self, item: Item, seed: int) -> list[Condition]:
        """The re-roll donor is not here: the positive control, which runs first, needs it."""
        return [
            *self.cross_k_conditions(item, seed, self.placing.sites, self.along_count(item)),
            *(self._count_patch(kind, item, seed) for kind in ("control", "unrelated")),
        ]
