"""Which sites a run patches: those of its settings, the one that `explain` found, or the paper's."""

from typing import Any, NamedTuple

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.hooks import Hooks
from mechinterp.engine.points import KEYS, ROTATED_KEYS, WEIGHINGS, point_of
from mechinterp.errors import UserError
from mechinterp.experiments.patching.settings import Patching
from mechinterp.experiments.patching.site import PAPERS, Site
from mechinterp.runs.run import Run

_WINDOW_S, _TEXT_WINDOW = 2.56, 16


class Placing(NamedTuple):
    sites: list[Site]  # one place and one kind of position, at each of the blocks to be tried
    window: range | None  # None on the text

    @property
    def central(self) -> Site:
        """On which the verdict rests."""
        return self.sites[len(self.sites) // 2]

    @property
    def layers(self) -> list[int]:
        return [layer for site in self.sites for layer in site.layers]

    def described(self) -> dict[str, Any]:
        frames = self.window and [self.window.start, self.window.stop]
        site = PAPERS if self.central.is_papers else str(self.central)
        return {"site": site, "layers": self.layers, "frames": frames}


def placing_of(model: Backbone, settings: Patching) -> Placing:
    """Refuses a site that this model lacks."""
    site, depth = Site.parsed(settings.site), len(model.blocks)
    chosen = site.layers or settings.layers or [depth // 4, depth // 2, 3 * depth // 4]
    points = sorted({point_of(model, site.hook(layer)) for layer in chosen})
    if (place := points[0].place) in WEIGHINGS:
        raise UserError(f"{place} has a column for each key, so no direction fits it. Patch queries or keys.")
    Hooks(model, {}, taps=dict.fromkeys(points, lambda states: None))
    layers = tuple(point.layer for point in points)
    groups = [layers] if site.layers else [(layer,) for layer in layers]
    default = (0, round(_WINDOW_S * model.frame_rate) if model.frame_rate else _TEXT_WINDOW)
    window = None if site.on_text else range(*(settings.frames or default))
    return Placing([Site(place, group, site.positions) for group in groups], window)


def found_site(run: Run) -> Site | None:
    """Where `explain` moved the count, if its results still stand and the method may use them."""
    found = run.stored_results().current_summary().get("circuit", {}).get("site")
    if not found or run.method.fixed_site:
        return None
    # A rotated key also holds its position, so the same keys are patched before they are turned.
    site = Site.of(found)
    return site._replace(place=KEYS) if site.place == ROTATED_KEYS else site
