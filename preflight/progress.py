"""Progress bars, on stderr and only for work that takes a while."""

import sys
from typing import Any


def progress_bar(description: str, *, total: float | None = None, unit: str = "it", show: bool = True) -> Any:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # its monitor thread would be alive when the scanner forks
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=1.5,
        mininterval=0.2 if sys.stderr.isatty() else 3,
        leave=False,
        disable=not show,
    )
