"""One look for each row. A preset's is the same everywhere, and no two rows of a page or a figure share a colour."""

import contextlib
import contextvars
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

import numpy as np
import pandas as pd

from precision_lab.numerics.formats import Format
from precision_lab.numerics.regime import Regime

INK, MUTED, RULE, ALARM = "#1f242b", "#636c77", "#e3e6ea", "#b3261e"

_FIXED = {
    "engine": "#b3261e",
    "fp32": "#3b4149",
    "fp64": "#98a1ac",
    "tf32": "#8a6d3b",
    "tpu_default": "#66bb88",
    "tpu_high": "#2f4f5f",
    "device_default": "#b89a7a",
    "bf16": "#1f6fc5",
    "bf16_amp": "#56b4e9",
    "bf16_naive": "#6142b0",
    "bf16_stochastic": "#123a73",
    "bf16_kahan": "#3d8f8f",
    "bf16_fused": "#4f86a8",
    "fp16": "#e8770e",
    "fp16_fused": "#a85a14",
    "fp16_scaled": "#0f9d76",
    "fp16_amp": "#d4ac00",
    "fp16_naive": "#cf2f3b",
    "fp16_pure": "#7d1d3f",
    "fp8": "#a845b8",
    "fp8_delayed": "#d48ae0",
    "fp8_block": "#12a5b5",
    "fp8_attention": "#5a1a6b",
    "mxfp8": "#6f9a1c",
    "mxfp8_ceil": "#4d6b12",
    "nvfp4": "#e8689f",
    "nvfp4_train": "#b8506b",
    "fp8_unscaled": "#14503c",
    "mxfp4": "#9c2a63",
    "int8": "#2f9e44",
    "int4": "#7a4b00",
    "nf4": "#8f7fe0",
    "e4m3": "#7b2d8e",
    "e5m2": "#2b8a6e",
    "e2m1": "#c4467d",
}
_OTHERS = ("#c2389b", "#00848c", "#8c9400", "#99582a", "#9370e8", "#2e7d32", "#e0566b", "#4a6a8a")
_DASHES = ((4.0, 1.5), (1.2, 1.2), (5.0, 1.2, 1.2, 1.2), (8.0, 2.0))
_APART = 0.1  # in Oklab, from where on two thin lines are told apart at a glance
_TO_CONES = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
_TO_OKLAB = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])

_palette: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("palette", default=None)

Arguments = ParamSpec("Arguments")
Drawn = TypeVar("Drawn")


def colour_of(regime: str | Regime | Format) -> str:
    """The regime's colour, as `#rrggbb`. A name that is no preset may get another in a figure, to avoid a clash."""
    name = regime if isinstance(regime, str) else regime.name
    usual = _FIXED.get(name) or _OTHERS[_digest(name)[0] % len(_OTHERS)]
    if (palette := _palette.get()) is None:
        return usual
    if name not in palette:
        palette[name] = usual if name in _FIXED else _apart_from([ALARM, *palette.values()], usual)
    return palette[name]


@contextlib.contextmanager
def one_palette(tables: Iterable[pd.DataFrame]) -> Iterator[None]:
    """Within it, each name keeps a colour of its own. The rows of `tables` choose first, and presets before all."""
    if _palette.get() is not None:  # a figure on a page takes the page's
        yield
        return
    columns = [table[key] for table in tables for key in ("regime", "format", "accumulator") if key in table]
    names = {str(name) for column in columns for name in column.dropna().unique()}
    token = _palette.set({})
    try:
        for name in sorted(names, key=lambda name: (name not in _FIXED, name)):
            colour_of(name)
        yield
    finally:
        _palette.reset(token)


def in_one_palette(draw: Callable[Arguments, Drawn]) -> Callable[Arguments, Drawn]:
    """For a function that draws the rows of a table."""

    @functools.wraps(draw)
    def drawing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Drawn:
        with one_palette(given for given in (*args, *kwargs.values()) if isinstance(given, pd.DataFrame)):
            return draw(*args, **kwargs)

    return drawing


def dashes_of(regime: str) -> tuple[float, ...]:
    """Presets and formats are solid. Other names may come to be many, so dashes help to tell them apart."""
    return () if regime in _FIXED else _DASHES[_digest(regime)[1] % len(_DASHES)]


def _apart_from(taken: list[str], usual: str) -> str:
    """`usual` if it is far enough from all that are `taken`, or else another of its kind, or else the farthest."""
    colours, places = _legible()
    liked = [usual, *_OTHERS]
    offered = np.concatenate([_in_oklab(liked), places])
    room = np.linalg.norm(offered[:, None] - _in_oklab(taken), axis=-1).min(axis=1)
    return next(itertools.compress(liked, room >= _APART), [*liked, *colours][room.argmax()])


@functools.cache
def _legible() -> tuple[list[str], np.ndarray]:
    """Some thousand colours that are neither too pale, too dark nor too loud on white, and where they lie."""
    colours = [f"#{r}{r}{g}{g}{b}{b}" for r, g, b in itertools.product("0123456789abcdef", repeat=3)]
    places = _in_oklab(colours)
    lightness, chroma = places[:, 0], np.hypot(places[:, 1], places[:, 2])
    is_legible = (lightness > 0.4) & (lightness < 0.78) & (chroma > 0.05) & (chroma < 0.2)
    return list(itertools.compress(colours, is_legible)), places[is_legible]


def _in_oklab(colours: list[str]) -> np.ndarray:
    """A space in which distances are about as the eye has them."""
    encoded = np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255
    return np.cbrt(encoded**2.2 @ _TO_CONES.T) @ _TO_OKLAB.T


def _digest(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()  # `hash` changes with the process
