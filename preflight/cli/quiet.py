"""Keeping what a model and its libraries say out of the report."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from preflight.errors import PreflightError
from preflight.units import printable

HELD_RECORDS = 20


@contextmanager
def quietly() -> Iterator[None]:
    """Prints go to stderr. Others' logs and warnings are held back, and the last are shown if the model fails."""
    held: deque[logging.LogRecord] = deque(maxlen=HELD_RECORDS)
    make_record = logging.getLogRecordFactory()

    def held_back(*fields: object, **named: object) -> logging.LogRecord:
        record = make_record(*fields, **named)
        if (record.name or "").partition(".")[0] != "preflight" and (record.levelno or 0) < logging.ERROR:
            held.append(record)
            record.levelno = -1  # under the level of every handler, those that libraries add for themselves too
        return record

    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    logging.setLogRecordFactory(held_back)
    logging.captureWarnings(True)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        for record in () if isinstance(error, PreflightError) else held:
            print(printable(f"{record.levelname} {record.name}: {record.getMessage().strip()}"), file=sys.stderr)
        raise
    finally:
        logging.captureWarnings(False)
        logging.setLogRecordFactory(make_record)
