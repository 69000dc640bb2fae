"""Finding the cuts that lie next to a short cut in its recording, wherever they are in the manifest."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from preflight.corpus.decoding import parse_line
from preflight.repair.cuts import convert

OVERLAP_SECONDS = 0.002  # through rounding; cuts that share more audio than this may share a word
PLACE = np.dtype([("line", np.int64), ("track", np.float64), ("start", np.float64), ("end", np.float64)])


class _Recording(msgspec.Struct, gc=False):
    id: str | int | None = None
    recording_id: str | int | None = None


class _Track(msgspec.Struct, gc=False):
    cut: _Cut


class _Cut(msgspec.Struct, gc=False):
    start: float = 0.0
    duration: float | None = None
    channel: float | list[float] | None = 0.0  # pandas writes 0 as 0.0
    recording: _Recording | None = None
    features: _Recording | None = None
    tracks: list[_Track] | None = None


_DECODER = msgspec.json.Decoder(_Cut)


def locate(lines: Iterable[tuple[int, bytes]]) -> np.ndarray:
    """Where the cuts are: a row for each channel of each recording that they use.

    ``track`` is a hash, equal in this process and its forks. A collision could only prevent a merge.
    """
    rows: list[tuple[int, int, float, float]] = []
    for number, line in lines:
        try:
            cut = _DECODER.decode(line)
        except (msgspec.MsgspecError, ValueError):
            if not line.strip():
                continue
            cut = convert(item := parse_line(line, number + 1), _Cut, number + 1, item)
        if cut.recording and type(cut.channel) is float:
            rows.append(
                (number, hash((cut.recording.id, cut.channel)) >> 11, cut.start, cut.start + (cut.duration or 0))
            )
        else:
            rows += _places(cut, number)
    return _usable(np.array(rows, PLACE))


def places_of(lines: Sequence[int], tracks: Sequence[Hashable], starts: ArrayLike, seconds: ArrayLike) -> np.ndarray:
    """The same for clips, each of which is on one track."""
    places = np.empty(len(lines), PLACE)
    places["line"], places["track"] = lines, np.fromiter(map(hash, zip(tracks)), np.int64, len(lines)) >> 11
    places["start"], places["end"] = starts, np.add(starts, seconds)
    return _usable(places)


def _usable(places: np.ndarray) -> np.ndarray:
    return places[np.isfinite(places["end"]) & (places["end"] > places["start"])]


def _places(cut: _Cut, number: int) -> Iterator[tuple[int, int, float, float]]:
    for track in cut.tracks or ():
        yield from _places(track.cut, number)
    recording = cut.recording.id if cut.recording else cut.features and cut.features.recording_id
    if recording is not None:
        for channel in cut.channel if isinstance(cut.channel, list) else [cut.channel]:
            yield number, hash((recording, channel)) >> 11, cut.start, cut.start + (cut.duration or 0)


class ShortCuts:
    """Answers, for a column of cuts at once, whether any short cut is within a given distance."""

    def __init__(self, places: np.ndarray, max_gap_seconds: float) -> None:
        self._reach = max_gap_seconds + 1e-6
        # Complex numbers sort by their real part first: by track, and then by time.
        self._starts = np.sort(places["track"] + 1j * places["start"])
        self._ends = np.sort(places["track"] + 1j * places["end"])

    def near(self, places: np.ndarray) -> np.ndarray:
        started = np.searchsorted(self._starts, places["track"] + 1j * (places["end"] + self._reach), "right")
        ended = np.searchsorted(self._ends, places["track"] + 1j * (places["start"] - self._reach))
        return started > ended


def links(places: np.ndarray, max_gap_seconds: float, max_cut_seconds: float) -> dict[int, int]:
    """For each line, the line that follows it closely on all its channels, with no other cut in or between them."""
    places = places[np.lexsort((places["line"], places["start"], places["track"]))]
    following: dict[int, int | None] = {}
    before_end, latest_end = -np.inf, -np.inf  # of the cuts before the current one; and with it
    rows = places.tolist()
    for (line, track, start, end), (next_line, next_track, next_start, next_end), after in zip(
        rows, [*rows[1:], (-1, None, 0.0, 0.0)], [*rows[2:], None, None]
    ):
        before_end, latest_end = latest_end, max(latest_end, end)
        adjacent = track == next_track and -OVERLAP_SECONDS <= next_start - end <= max_gap_seconds + 1e-6
        clear = before_end <= start + OVERLAP_SECONDS
        clear = clear and not (after and after[1] == track and after[2] < next_end - OVERLAP_SECONDS)
        has_room = max(end - start, next_end - next_start) <= max_cut_seconds  # saves reading a long cut in vain
        follower = next_line if adjacent and clear and has_room and next_line != line else None
        following[line] = follower if following.get(line, follower) == follower else None
        if track != next_track:
            latest_end = -np.inf
    return {line: follower for line, follower in following.items() if follower is not None}
