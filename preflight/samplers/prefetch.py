"""How far the loaders around a sampler have read ahead of training.

A loader never tells its sampler, and a checkpoint that counted the batches in its queues would skip them. So the
sampler looks at who is calling it.
"""

import sys
from collections.abc import Iterator
from types import FrameType


def steps_trained(steps_given: int, is_giving: bool) -> int:
    """Call while a batch is asked for: how many will have reached training until the next one is asked for.

    :param steps_given: before this request.
    :param is_giving: False at the end of the epoch.
    """
    trained, read_one_ahead = steps_given + is_giving, False
    for module, frame in _callers():
        if frame.f_code.co_name == "_try_put_index" and module.startswith(("torch.", "torchdata.")):
            workers = frame.f_locals["self"]
            trained -= is_giving + workers._send_idx - workers._rcvd_idx
        elif module == "accelerate.data_loader":
            read_one_ahead = True
        elif module.endswith(".loops.fetchers"):  # Lightning's, where the loader has no length
            read_one_ahead |= getattr(frame.f_locals.get("self"), "length", 0) is None
    return max(trained - read_one_ahead, 0)


def is_torchdata_calling() -> bool:
    """``StatefulDataLoader`` keeps a state with each batch in its queues, so it wants the position as it is."""
    return any(module.startswith("torchdata.") for module, _ in _callers())


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back
