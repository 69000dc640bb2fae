"""The plan: which cuts to keep, and three safe ways to batch them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct

from preflight import files
from preflight.corpus.corpus import Corpus
from preflight.corpus.findings import Finding
from preflight.corpus.sources import Scannable
from preflight.corpus.tokenizers import TokenizerLike
from preflight.memory.budget import Budget
from preflight.memory.profile import Profile
from preflight.memory.shape import Amount, Count, PositiveAmount, Shape
from preflight.notes import Note
from preflight.planning.buckets import Bucket
from preflight.planning.forecast import Forecast
from preflight.planning.keep import KeepRule
from preflight.planning.lhotse_settings import SafeSettings
from preflight.token_unit import TokenUnit

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from lhotse.cut import Cut

    from preflight.integrations.hf.sizing import TrainerAnswer
    from preflight.samplers.batch_sampler import PlanBatchSampler
    from preflight.samplers.cut_sampler import PlanSampler


class Request(Struct, frozen=True, kw_only=True):
    """The limits that the user asked for, beyond those of the model and the card."""

    min_cut_seconds: Amount | None = None
    max_cut_seconds: PositiveAmount | None = None
    max_batch_seconds: PositiveAmount | None = None
    keep_broken_cuts: bool = False


class TighterLimits(Struct, frozen=True):
    """What tighter length limits would lose, and the audio a step that the flags and the buckets would then give."""

    min_cut_seconds: float
    max_cut_seconds: float
    lost_cuts: int
    lost_seconds: float
    flags_audio_per_step_seconds: float | None
    sampler_audio_per_step_seconds: float


class PlannedData(files.Unsaved):
    """What a plan was made for, so that it can be drawn, and shrunk by ``confirm``."""

    def __init__(self, corpus: Corpus | None = None) -> None:
        self.corpus = corpus


class Plan(Struct, frozen=True, kw_only=True):
    """What :func:`preflight.plan` returns.

    >>> plan.to_file("plan.json")
    >>> sampler = preflight.Plan.from_file("plan.json").sampler(cuts)
    """

    profile: Profile
    budget: Budget
    request: Request
    keep: KeepRule
    kept_cuts: Count
    kept_seconds: Amount
    dropped: tuple[Finding, ...]
    repairable_seconds: Amount  # of the dropped audio, what preflight fix could keep
    flags: SafeSettings | None  # for a recipe's command line; None when no value of the flags is safe
    arguments: SafeSettings  # for lhotse's own sampler
    buckets: Annotated[tuple[Bucket, ...], Meta(min_length=1)]  # for preflight's samplers
    forecast: Forecast  # of the buckets
    prices: tuple[TighterLimits, ...]
    validation: Plan | None = None  # its flags are the recipe's validation sampler under this plan's
    confirmed: bool = False
    notes: tuple[Note, ...] = ()
    data: PlannedData = PlannedData()

    def __repr__(self) -> str:
        state = "confirmed" if self.confirmed else "not confirmed"
        return (
            f"Plan({self.kept_cuts:,} cuts of {self.min_cut_seconds:g} to {self.max_cut_seconds:g} s, "
            f"{len(self.buckets)} buckets, {self.forecast.audio_per_step_seconds:,.0f} s of audio a step, {state})"
        )

    def _repr_html_(self) -> str:
        from preflight.integrations import advice_for
        from preflight.report.html import plan_html

        return plan_html(advice_for(self))

    @property
    def corpus(self) -> Corpus | None:
        """What it was planned for; None once it has been through a file."""
        return self.data.corpus

    @property
    def min_cut_seconds(self) -> float:
        return self.keep.min_cut_seconds

    @property
    def max_cut_seconds(self) -> float:
        return self.keep.max_cut_seconds

    @property
    def max_duration(self) -> int | float | None:
        return self.flags.settings.max_duration if self.flags else None

    @property
    def num_buckets(self) -> int | None:
        return self.flags.settings.num_buckets if self.flags else None

    @property
    def drop_last(self) -> bool | None:
        return self.flags.settings.drop_last if self.flags else None

    @property
    def token_unit(self) -> TokenUnit:
        return self.profile.token_unit

    @property
    def corners(self) -> tuple[Shape, ...]:
        """The worst shapes of all three levels. Every batch is within one of them."""
        stock = [shape for level in (self.flags, self.arguments) if level for shape in level.corners]
        return tuple(dict.fromkeys([*(bucket.shape for bucket in self.buckets), *stock]))

    @property
    def extrapolates(self) -> bool:
        """Whether a batch can be larger than any that was run."""
        return not self.confirmed and not self.profile.train.covers(self.corners)

    def sampler(
        self,
        cuts: Iterable[Cut],
        shuffle: bool = True,
        seed: int | Literal["randomized", "trng"] = 0,
        world_size: int | None = None,
        rank: int | None = None,
        tokenizer: TokenizerLike | None = None,
        max_batch_seconds: float | None = None,
        weights: Sequence[float] | None = None,
        num_samples: int | None = None,
    ) -> PlanSampler:
        """The buckets, as a lhotse sampler. Pass the cuts unfiltered: it skips those that the plan drops.

        :param world_size: and ``rank``; by default those of the process group, as in lhotse.
        :param tokenizer: the one that the corpus was scanned with, unless that was a file which is still there.
        :param max_batch_seconds: a cap on padded audio a batch, to keep a learning-rate schedule.
        :param weights: one for each cut; each epoch then draws ``num_samples`` cuts, as lhotse's weighted sampler does.
        """
        from preflight.samplers.cut_sampler import PlanSampler

        return PlanSampler(
            self, cuts, shuffle, seed, world_size, rank, tokenizer, max_batch_seconds, weights, num_samples
        )

    def batch_sampler(
        self,
        dataset: Scannable | Corpus,
        shuffle: bool = True,
        seed: int = 0,
        world_size: int | None = None,
        rank: int | None = None,
        tokenizer: TokenizerLike | None = None,
    ) -> PlanBatchSampler:
        """The buckets, for ``DataLoader(dataset, batch_sampler=...)``.

        :param dataset: anything that :func:`preflight.scan` reads, or its corpus, with rows in the dataset's order.
        """
        from preflight.integrations import scan_for
        from preflight.samplers.batch_sampler import PlanBatchSampler

        return PlanBatchSampler(self, scan_for(self, dataset, tokenizer), shuffle, seed, world_size, rank)

    def for_trainer(self) -> TrainerAnswer:
        """For a Hugging Face model: ``.arguments`` for ``TrainingArguments``, and the figures behind them."""
        from preflight.integrations.hf.sizing import answer

        return answer(self)

    def for_nemo(self) -> dict[str, Any]:
        """The buckets, as settings to merge into a NeMo configuration."""
        from preflight.integrations.nemo.export import nemo_settings

        return nemo_settings(self)

    def to_file(self, path: files.PathLike) -> None:
        files.save(path, "plan", self)

    @staticmethod
    def from_file(path: files.PathLike) -> Plan:
        return files.load(path, "plan", Plan)
