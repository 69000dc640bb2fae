"""lhotse's cut manifests. They are JSON lines once they are open, and other such formats override what differs."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from preflight.corpus.columns import to_chunk
from preflight.corpus.decoding import decode_lines
from preflight.corpus.lines import BadLine, LineFile
from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.repair import neighbours
from preflight.repair.audio import Audio, CutAudio
from preflight.repair.cuts import Item, RawCut, read_cut, to_line
from preflight.repair.survey import Measures

_SHAR = re.compile(rb'"shar"(?:(?<=type": "shar")|(?<=type":"shar"))')
_SHAR_REFUSAL = (
    "this is Shar data, whose cuts are paired with their audio and features by position, so splitting or removing "
    "cuts would break it. Fix the manifest that it was exported from, and export again."
)


class CutLines:
    suffixes: tuple[str, ...] = (".jsonl", ".jsonl.gz")  # of the output

    def aside_suffix(self, suffix: str) -> str:
        return ".jsonl.gz"

    def measure(self, data: bytes | memoryview, tokenizer: Tokenizer) -> tuple[Measures, int]:
        """The cuts of a block, and its number of lines."""
        if shar := _SHAR.search(data):
            raise BadLine(bytes(data[: shar.start()]).count(b"\n") + 1, _SHAR_REFUSAL)
        cuts, lines = decode_lines(data, set())
        groups = [cut.supervisions for cut in cuts]
        texts = [(g[0].text or "") if len(g) == 1 else " ".join([s.text or "" for s in g]) for g in groups]
        return Measures.of(to_chunk(cuts, tokenizer), texts), lines

    def locate(self, lines: Iterable[tuple[int, bytes]]) -> np.ndarray:
        return neighbours.locate(lines)

    def read(self, line: bytes, number: int) -> RawCut:
        return read_cut(line, number)

    def write(self, item: Item) -> bytes:
        return to_line(item)

    def moved(self, lines: list[bytes]) -> list[bytes]:
        """The lines as they must read in the output's folder."""
        return lines

    def open_audio(self, cut: RawCut) -> Audio:
        return CutAudio(cut).read


def refuse_shar(path: Path) -> None:
    """A shard of cuts has a shard of another field beside it: a tar file, or lines that name their cuts."""
    shard = re.fullmatch(r"cuts\.(\d{6,})\.jsonl(\.gz)?", path.name)
    for other in filter(Path.is_file, path.parent.glob(f"*.{shard[1]}.*")) if shard else ():
        with LineFile(str(other)) as file:
            if other.suffix == ".tar" or file.head.startswith(b'{"cut_id"'):
                raise InputError(f"{path}: {_SHAR_REFUSAL}")
