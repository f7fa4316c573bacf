"""Timing, peak memory and verdicts."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The best time of `repeats`, and the result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_gb() -> float:
    """Linux's own high-water mark; getrusage would include the parent process's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def _with_peak(function: Callable, *arguments: Any) -> tuple[Any, float]:
    return function(*arguments), peak_gb()


def isolated(function: Callable, *arguments: Any) -> tuple[Any, float]:
    """The result from a fresh process, and that process's peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def say(line: str) -> None:
    print(line, flush=True)


def _verdict(name: str, value: float, target: str, unit: str, met: bool) -> None:
    say(f"  {name}: {value:.2f}{unit} (target {target}{unit}: {'met' if met else 'MISSED'})")


def at_least(name: str, value: float, target: float, unit: str = "x") -> None:
    _verdict(name, value, f"at least {target:g}", unit, value >= target)


def at_most(name: str, value: float, target: float, unit: str = "x") -> None:
    _verdict(name, value, f"at most {target:g}", unit, value <= target)
