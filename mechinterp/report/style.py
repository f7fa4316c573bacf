"""What every figure shares: colours, sizes, and how it is saved."""

import io
import re
import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import pandas as pd

# matplotlib loads only when a figure is drawn, since every experiment imports this file.
if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

K_LABEL = "Requested count k"

# From Okabe and Ito's colour-blind-safe palette. Markers differ too, for print.
ARM_STYLES: dict[str, dict[str, Any]] = {
    "repeated": {"color": "#D55E00", "marker": "o"},
    "control": {"color": "#0072B2", "marker": "s"},
    "never-cycled control": {"color": "#009E73", "marker": "^"},
    "repeated sentence": {"color": "#CC79A7", "marker": "D"},
}
# For whatever is not an arm: Paul Tol's muted palette, so that no arm's colour means something else.
_OTHERS = ("#000000", "#AA4499", "#999933", "#117733", "#332288", "#88CCEE", "#882255", "#44AA99", "#DDCC77")
GUIDE: dict[str, Any] = {"color": "#777777", "linewidth": 0.8, "linestyle": "--", "zorder": 0}
WIDTHS = {"column": 3.3, "page": 6.9}  # inches, as in two-column papers
SCREEN_WIDTH = 5.0
FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}  # with what would vary left out
_SETTINGS: Any = {
    "font.size": 8,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # embedded TrueType; publishers refuse Type 3
    "svg.fonttype": "path",
    "svg.hashsalt": "mechinterp",
    "savefig.dpi": 300,
}
_LABEL_CHARACTERS, _INCHES_A_CHARACTER, _MAX_TICKS = 30, 0.062, 10


def other_style(number: int) -> dict[str, Any]:
    return {"color": _OTHERS[number % len(_OTHERS)], "marker": "osD^vP*X<>"[number % 10]}


def plain(label: Any) -> str:
    """A user's name for something, kept short, and kept from being read as mathematics."""
    text = " ".join(str(label).split())
    half = _LABEL_CHARACTERS // 2
    return (text if len(text) <= _LABEL_CHARACTERS else f"{text[: half - 1]}…{text[-half:]}").replace(
        "$", r"\$"
    )


def _new_axes(width: float) -> Axes:
    options: dict[str, Any] = {"figsize": (width, 1.7 + 0.24 * width), "layout": "constrained"}
    if (
        shell := sys.modules.get("IPython")
    ) and shell.get_ipython():  # a notebook shows only pyplot's figures
        from matplotlib import pyplot

        return pyplot.figure(**options).subplots()
    from matplotlib.figure import Figure

    return Figure(**options).subplots()


def _legend(ax: Axes, own_figure: bool) -> None:
    # Not matplotlib's own list, which drops any name that starts with an underscore.
    drawn = (*ax.lines, *ax.collections, *ax.patches)
    handles = [
        part for part in drawn if not re.fullmatch(r"|_child[0-9]+|_nolegend_", str(part.get_label() or ""))
    ]
    if not handles:
        return
    labels = [str(handle.get_label()) for handle in handles]
    options: dict[str, Any] = {
        "frameon": False,
        "fontsize": "small",
        "columnspacing": 1,
        "handletextpad": 0.5,
    }
    if own_figure and (figure := ax.get_figure(root=True)):
        columns = int(figure.get_figwidth() / (0.4 + _INCHES_A_CHARACTER * max(map(len, labels))))
        figure.legend(handles, labels, loc="outside upper center", ncols=max(columns, 1), **options)
        figure.set_figheight(figure.get_figheight() + 0.14 * ((len(labels) - 1) // max(columns, 1)))
    else:
        ax.legend(handles, labels, **options)


def figure(draw: Callable[[pd.DataFrame, Axes], None]) -> Callable[..., Axes]:
    """Makes `ax` optional. Without it there is a new figure, `width` inches wide."""

    @wraps(draw)
    def drawn(table: pd.DataFrame, ax: Axes | None = None, width: float = SCREEN_WIDTH) -> Axes:
        import matplotlib

        with matplotlib.rc_context(None if ax else _SETTINGS):
            axes = ax or _new_axes(width)
            axes.set_gid(None if ax else "own")
            draw(table, axes)
            _legend(axes, ax is None)
        return axes

    return drawn


def one_row_each(ax: Axes, labels: list[str]) -> None:
    """Name the rows from the top, and give a figure of our own the height for them."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    if ax.get_gid() == "own" and (figure := ax.get_figure(root=True)):
        figure.set_figheight(max(1.8, 1.0 + 0.17 * len(labels)))


def log_ticks(ax: Axes, values: pd.Series, label: str) -> None:
    """A logarithmic x axis, marked at as many of `values` as stay apart."""
    ticks: list[float] = []
    for value in sorted(set(values), reverse=True):
        if not ticks or ticks[-1] / value >= (values.max() / values.min()) ** (1 / 13):
            ticks.append(value)
    ax.set_xscale("log")
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set_xticks([], minor=True)
    ax.set_xlabel(label)


def heat_map(ax: Axes, grid: pd.DataFrame, label: str) -> None:
    image = ax.imshow(
        grid.to_numpy(float), vmin=0, vmax=1, aspect="auto", cmap="cividis", interpolation="none"
    )
    ax.figure.colorbar(image, ax=ax, label=label)
    for set_ticks, names, most in (
        (ax.set_xticks, grid.columns, _MAX_TICKS // 2 + 1),
        (ax.set_yticks, grid.index, _MAX_TICKS),
    ):
        step = -(-len(names) // most)
        set_ticks(range(0, len(names), step), [str(name) for name in names[::step]])


def as_image(drawn: Any, kind: str) -> bytes:
    """The same table always gives the same bytes."""
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS):
        drawn.savefig(buffer, format=kind, metadata=FORMATS[kind])
    return buffer.getvalue()
