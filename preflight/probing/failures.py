"""What kind of failure a step's exception is."""

import re
from collections.abc import Iterator

import torch

_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED")
# cuFFT and cuDNN say these when they get no workspace, and the allocator on MIG when it cannot ask NVML who has the
# memory. A broken installation says them too.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"CUFFT_INTERNAL_ERROR|[Uu]nable to find (a valid cuDNN algorithm|an engine)|NVML_SUCCESS == .*INTERNAL ASSERT"
)
_CEILING = re.compile(
    r"32-bit index|32BitIndex|INT_MAX|numeric_limits<int|integer out of range|invalid configuration argument"
    r"|CUDNN_STATUS_NOT_SUPPORTED|batch size exceeds"
)
_OF_SIZE = (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError)
_NOT_OF_SIZE = (NotImplementedError, RecursionError, UnicodeError)


def is_out_of_memory(error: BaseException | None, is_large_batch: bool) -> bool:
    """``is_large_batch``: a smaller one has run, so the installation works."""
    for cause in _with_causes(error):
        if isinstance(cause, torch.cuda.OutOfMemoryError):
            return True
        text = str(cause) if isinstance(cause, RuntimeError) else ""
        if _OUT_OF_MEMORY.search(text) or (is_large_batch and _PERHAPS_OUT_OF_MEMORY.search(text)):
            return True
    return False


def is_ceiling(error: BaseException) -> bool:
    """Whether a batch was too large for a kernel's indices, whatever the memory."""
    return isinstance(error, RuntimeError) and bool(_CEILING.search(str(error)))


def can_come_from_size(error: BaseException | None) -> bool:
    """Whether a model could raise this for an input that is too short or too long, as it could not an ImportError."""
    causes = list(_with_causes(error))
    return bool(causes) and all(isinstance(c, _OF_SIZE) and not isinstance(c, _NOT_OF_SIZE) for c in causes)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
