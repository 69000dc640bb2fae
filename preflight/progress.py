"""Progress bars, on stderr and only for work that takes a while."""

import sys
import time
from typing import Any

DELAY_SECONDS = 2.0


class ProgressBar:
    """tqdm is imported only once the delay has passed: that takes a tenth of a small scan."""

    def __init__(self, description: str, *, total: float | None = None, unit: str = "it", show: bool = True) -> None:
        self._options = {"desc": description, "total": total, "unit": unit, "unit_scale": unit == "B"}
        self._due = time.monotonic() + DELAY_SECONDS if show else float("inf")
        self._done = 0.0
        self._bar: Any = None

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, amount: float = 1) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() > self._due:
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # its monitor thread would be alive when the scanner forks
            options: Any = self._options
            self._bar = tqdm(
                **options, initial=int(self._done), mininterval=0.2 if sys.stderr.isatty() else 3, leave=False
            )
