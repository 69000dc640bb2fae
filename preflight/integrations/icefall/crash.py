"""Why the batch that icefall saved on a crash was large, or that it was not."""

from __future__ import annotations

import numpy as np
from msgspec import Struct

from preflight.corpus.tokenizers import Tokenizer
from preflight.errors import InputError
from preflight.integrations.icefall.saved import SavedFile
from preflight.memory.budget import Budget
from preflight.memory.profile import Profile
from preflight.memory.shape import Shape

FRAME_SHIFT = 0.01  # every icefall recipe's
STANDS_OUT = 1.5  # times the next longest cut, or transcript
NEAR_BUDGET = 0.9

TERM_NAMES = {
    "1": "the fixed cost of a step",
    "B": "the number of cuts",
    "BT": "padded audio (cuts × seconds)",
    "BT²": "attention (cuts × seconds²)",
    "T²": "the longest cut (seconds²)",
    "BU": "padded text (cuts × tokens)",
    "BU²": "attention over text (cuts × tokens²)",
    "BTU": "the loss lattice (cuts × seconds × tokens)",
}


class BatchCut(Struct, frozen=True):
    id: str
    seconds: float
    tokens: int
    words: int


class Explanation(Struct, frozen=True, kw_only=True):
    inputs: tuple[int, ...]  # the feature tensor's shape
    shape: Shape
    cuts: tuple[BatchCut, ...]  # longest first
    padding_share: float
    least_max_duration: float  # a dynamic sampler with less cannot emit this batch
    culprit: BatchCut | None  # the cut that alone sets the padded length, or else the padded text
    shape_without_culprit: Shape | None
    term: str | None  # of TERM_NAMES
    size_explains: bool | None  # None without a profile, when nothing stands out either way
    has_non_finite_features: bool
    peak_bytes: int | None = None
    peak_bytes_without_culprit: int | None = None
    budget_bytes: int | None = None


def explain(path: str, tokenizer: Tokenizer, profile: Profile | None, budget: Budget | None) -> Explanation:
    saved = SavedFile.read(path)
    inputs, cuts = _read_batch(saved, tokenizer)
    shape = Shape(inputs[0], max(inputs[1] * FRAME_SHIFT, cuts[0].seconds), max(cut.tokens for cut in cuts))
    culprit, term = _culprit(cuts)
    others = [cut for cut in cuts if cut is not culprit]
    without = Shape(max(shape.cuts - 1, 1), others[0].seconds, max(cut.tokens for cut in others)) if culprit else None
    features = saved.values(saved.content["inputs"])
    size_explains = True if culprit else None
    peaks: list[int | None] = [None, None]
    if profile is not None and budget is not None:
        curve = profile.train
        peaks = [int(curve.upper_bytes(s.cuts, s.seconds, s.tokens)) if s else None for s in (shape, without)]
        parts = curve.term_bytes(shape)
        term = max(parts, key=lambda name: parts[name])
        size_explains = (peaks[0] or 0) > NEAR_BUDGET * budget.usable_bytes
    return Explanation(
        inputs=inputs,
        shape=shape,
        cuts=tuple(cuts),
        padding_share=max(1 - sum(cut.seconds for cut in cuts) / (shape.cuts * shape.seconds), 0.0),
        least_max_duration=shape.cuts * cuts[1].seconds if len(cuts) > 1 else 0.0,
        culprit=culprit,
        shape_without_culprit=without,
        term=term,
        size_explains=size_explains,
        has_non_finite_features=features is not None and not np.isfinite(features).all(),
        peak_bytes=peaks[0],
        peak_bytes_without_culprit=peaks[1],
        budget_bytes=budget.usable_bytes if budget else None,
    )


def _read_batch(saved: SavedFile, tokenizer: Tokenizer) -> tuple[tuple[int, ...], list[BatchCut]]:
    batch = saved.content if isinstance(saved.content, dict) else {}
    inputs, supervisions = saved.shape(batch.get("inputs")), batch.get("supervisions")
    frames = saved.values(supervisions.get("num_frames")) if isinstance(supervisions, dict) else None
    if (
        inputs is None
        or len(inputs) != 3
        or frames is None
        or not (frames > 0).all()
        or not isinstance(supervisions, dict)
    ):
        raise InputError(
            f"{saved.path}: not a batch of features as icefall saves it on a crash. Give exp/batch-….pt; for a "
            "checkpoint use preflight check --checkpoint."
        )

    def column(name: str) -> list[object]:
        values = supervisions.get(name)
        return values if isinstance(values, list) and len(values) == len(frames) else [None] * len(frames)

    cuts = []
    for row, (count, text, cut) in enumerate(zip(frames.tolist(), column("text"), column("cut"))):
        text = text if isinstance(text, str) else ""
        cut_id = cut.get("id") if isinstance(cut, dict) else None
        name = cut_id if isinstance(cut_id, str) else f"row {row}"
        cuts.append(BatchCut(name, round(count * FRAME_SHIFT, 6), len(tokenizer.encode(text)), len(text.split())))
    return inputs, sorted(cuts, key=lambda cut: -cut.seconds)


def _culprit(cuts: list[BatchCut]) -> tuple[BatchCut | None, str | None]:
    if len(cuts) < 2:
        return None, None
    if cuts[0].seconds > STANDS_OUT * cuts[1].seconds:
        return cuts[0], "BT"
    wordiest, second = sorted(cuts, key=lambda cut: -cut.tokens)[:2]
    return (wordiest, "BU") if wordiest.tokens > 2 * STANDS_OUT * max(second.tokens, 10) else (None, None)
