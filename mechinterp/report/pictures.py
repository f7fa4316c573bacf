"""Small pictures of one take, for the take browser. Time runs from left to right in both."""

import io

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy.fft import rfft

_MAX_WIDTH, _COLUMNS_A_SECOND, _WINDOW_S, _TOP_HZ, _ROWS, _RANGE_DB, _SHADES = (
    1200,
    50,
    0.016,
    6000,
    64,
    60,
    16,
)
_PALETTE = colormaps["Greys"](np.linspace(0, 1, _SHADES), bytes=True)[:, :3].tobytes()


def _png(levels: Float[np.ndarray, "row column"]) -> bytes:
    image = Image.fromarray(np.round(np.nan_to_num(levels).clip(0, 1) * (_SHADES - 1)).astype(np.uint8))
    image.putpalette(_PALETTE)
    image.save(buffer := io.BytesIO(), "PNG", bits=4, compress_level=3)
    return buffer.getvalue()


def spectrogram_png(audio: Float[np.ndarray, " sample"], rate: int) -> bytes:
    size, columns = (
        round(_WINDOW_S * rate),
        int(np.clip(len(audio) / rate * _COLUMNS_A_SECOND, 1, _MAX_WIDTH)),
    )
    centres = ((np.arange(columns) + 0.5) * len(audio) / columns).astype(int)
    windows = sliding_window_view(np.pad(audio, (size // 2, size)), size)[centres]
    power = np.abs(rfft(windows * np.hanning(size).astype(np.float32))) ** 2
    rows = np.linspace(min(_TOP_HZ, rate / 2) * size / rate, 0, _ROWS).astype(int)
    level = 10 * np.log10(power[:, rows].T + 1e-10)
    return _png(1 + (level - max(level.max(), -_RANGE_DB / 2)) / _RANGE_DB)


def attention_png(attention: Float[np.ndarray, "frame text"]) -> bytes:
    """The first text token is at the top. The square root keeps faint attention visible."""
    starts = np.linspace(0, len(attention), min(len(attention), _MAX_WIDTH), endpoint=False).astype(int)
    return _png(np.sqrt(np.maximum.reduceat(attention, starts).T / max(attention.max(), 1e-9)))
