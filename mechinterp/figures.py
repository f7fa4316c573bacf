"""Every figure by name. Each takes a table, draws on `ax` or on a new figure, and returns its axes."""

from collections.abc import Callable
from typing import Any

from mechinterp.flow.report import loss_curve
from mechinterp.tools.export import every_section

_FIGURES = {plot.name: plot.draw for x in every_section() for plot in x.plots} | {"loss_curve": loss_curve}
__all__ = sorted(_FIGURES)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _FIGURES:
        raise AttributeError(f"There is no figure {name!r}. Choose from: {', '.join(__all__)}.")
    return _FIGURES[name]


def __dir__() -> list[str]:
    return __all__
