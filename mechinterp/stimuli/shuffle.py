"""Orders of a cycled word list that keep its words and destroy its period."""

import math
import random
from collections.abc import Sequence
from operator import eq, ne

_LAGS = range(2, 13)
_MATCH_TOLERANCE = 0.10
_MIN_SIBLING_DISTANCE = 6
# Two words cannot avoid neighbouring themselves. Among the orders that meet the other rules,
# this is the fewest equal neighbours that three siblings can all have (by exhaustive search).
_EQUAL_NEIGHBOURS_AT_PERIOD_2 = 9


def _violation(order: list[int], period: int, siblings: Sequence[list[int]]) -> float:
    """Zero when the order is acceptable, and larger the further it is from that."""
    k = len(order)
    chance = (k / period - 1) / (k - 1)
    total = 0.0
    for lag in _LAGS:
        share = sum(map(eq, order, order[lag:])) / (k - lag)
        total += 20 * max(0.0, abs(share - chance) - _MATCH_TOLERANCE)
    run = 0
    for same in map(eq, order, order[period:]):
        run = run + 1 if same else 0
        total += run > period
    allowed = _EQUAL_NEIGHBOURS_AT_PERIOD_2 if period == 2 else 0
    total += max(0, sum(map(eq, order, order[1:])) - allowed)
    for sibling in siblings:
        total += max(0, _MIN_SIBLING_DISTANCE - sum(map(ne, order, sibling)))
    return total


def aperiodic_orders(period: int, k: int, count: int) -> list[list[int]]:
    """`count` permutations of 0, 1 .. period-1, 0, 1 .., found by simulated annealing."""
    # Only Random.random() is promised to give the same stream in every Python version.
    draw = random.Random(period).random
    found: list[list[int]] = []
    while len(found) < count:
        order = sorted((i % period for i in range(k)), key=lambda _: draw())
        cost = _violation(order, period, found)
        for step in range(2000):
            if cost == 0:
                found.append(order)
                break
            i, j = int(draw() * k), int(draw() * k)
            if order[i] == order[j]:
                continue
            swapped = order.copy()
            swapped[i], swapped[j] = order[j], order[i]
            new_cost = _violation(swapped, period, found)
            temperature = 0.1 + 0.6 * 0.997**step
            if new_cost <= cost or draw() < math.exp((cost - new_cost) / temperature):
                order, cost = swapped, new_cost
    return found
