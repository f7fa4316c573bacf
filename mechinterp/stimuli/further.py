"""The further sets. None is pooled with the core items."""

from collections.abc import Iterator
from functools import partial

from mechinterp.stimuli.core import CARRIERS
from mechinterp.stimuli.item import Carrier, Item, StimulusSet, cycle
from mechinterp.stimuli.pool import never_cycled
from mechinterp.stimuli.shuffle import aperiodic_orders

_LADDER_CARRIERS = [carrier for name, carrier in CARRIERS.items() if name != "t2"]
_LADDER_COUNTS = (16, 24, 32)
SHUFFLED_K = 24  # also the one count at which odd periods divide evenly


def never_cycled_items() -> Iterator[Item]:
    for carrier in CARRIERS.values():
        for k in (12, 16, 24, 32):
            units = never_cycled(carrier.target, k)
            yield carrier.item(carrier.item_id("ap", k), units)


def extension_items() -> Iterator[Item]:
    for carrier in (CARRIERS[name] for name in ("t1", "t3", "t4")):
        for k in (48, 64, 96, 128):
            for kind, units in (
                ("wr", [carrier.target] * k),
                ("ct", never_cycled(carrier.target, k)),
            ):
                yield carrier.item(carrier.item_id(kind, k, digits=3), units)


def _blocks(carrier: Carrier, period: int, k: int) -> list[list[str]]:
    """One block of `period` words for each rotation; together they use the pool evenly."""
    pool = carrier.pool
    if period == 1:
        return [[carrier.target]]
    if period == k:
        return [never_cycled(carrier.target, k)]
    if period in (3, 6):
        stride = period // 3
        return [[pool[(r + j) % 8] for j in range(period)] for r in range(0, 8, stride)]
    return [list(pool[r :: 8 // period]) for r in range(8 // period)]


def _ladder_id(carrier: Carrier, k: int, period: int, rotation: int) -> str:
    return f"{carrier.item_id('pd', k)}_p{period:02d}_r{rotation}"


def period_items() -> Iterator[Item]:
    for carrier in _LADDER_CARRIERS:
        for k in _LADDER_COUNTS:
            for period in (1, 2, 3, 4, 6, 8, k) if k == SHUFFLED_K else (1, 2, 4, 8, k):
                for r, block in enumerate(_blocks(carrier, period, k)):
                    item_id = _ladder_id(carrier, k, period, r)
                    yield carrier.item(item_id, cycle(block, k), f"r{r}")


def shuffled_items() -> Iterator[Item]:
    k = SHUFFLED_K
    for period in (2, 4, 8):
        orders = {f"x{i}": order for i, order in enumerate(aperiodic_orders(period, k, count=3))}
        orders = {"z": [i % period for i in range(k)], **orders}
        for carrier in _LADDER_CARRIERS:
            for r, block in enumerate(_blocks(carrier, period, k)):
                for variant, order in orders.items():
                    item_id = f"{_ladder_id(carrier, k, period, r)}_{variant}"
                    yield carrier.item(item_id, [block[i] for i in order], variant)


def punctuation_items() -> Iterator[Item]:
    for carrier in _LADDER_CARRIERS:
        for k in _LADDER_COUNTS:
            units = [carrier.target] * k
            blocks = {
                "bare": " ".join(units),
                "comma": ", ".join(units),
                "stop": " ".join(f"{unit.capitalize()}." for unit in units),
                "and": " and ".join(units),
            }
            for variant, block in blocks.items():
                item_id = f"{carrier.item_id('pd', k)}_d{variant}"
                yield carrier.item(item_id, units, variant, block)


_further = partial(StimulusSet, main=False, paired=False, language="en")
NEVER_CYCLED = _further(never_cycled_items, extends_core=True)
EXTENSION = _further(extension_items, paired=True, extends_core=True, fixed_budget=8192)
PERIOD, SHUFFLED, PUNCTUATION = map(_further, (period_items, shuffled_items, punctuation_items))
