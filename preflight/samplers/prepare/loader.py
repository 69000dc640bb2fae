"""``prepare``: a DataLoader and a step in, the same loader with planned batches out."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import torch
from msgspec import structs
from torch.utils.data import DataLoader

from preflight.corpus.tokenizers import TokenizerLike
from preflight.errors import InputError, PreflightError
from preflight.files import PathLike
from preflight.memory.limits import Limits
from preflight.planning.plan import Plan, Request
from preflight.probing import ranks
from preflight.probing.meter import DeviceName, resolve_device
from preflight.probing.workload import Order, Workload
from preflight.samplers.loaders import transforms_of
from preflight.samplers.losses import MAX_LOSS, require_small_loss
from preflight.samplers.prepare import reach
from preflight.samplers.prepare.counting import TokenCount
from preflight.samplers.prepare.cuts import dataset_of
from preflight.samplers.prepare.keeping import confirmed_plan, saved_plan
from preflight.samplers.prepare.kinds import CutData, LoaderData, Reading, RowData, is_lhotse, require_plannable
from preflight.samplers.prepare.luck import randomness_restored
from preflight.samplers.prepare.standby import BesideTraining, Watched
from preflight.units import format_bytes, parse_bytes

logger = logging.getLogger("preflight")

TRIMMING = "filter_uneven_sized_batch"  # of icefall's recipes

Loader = TypeVar("Loader", bound=DataLoader)


def prepare(
    loader: Loader,
    step: Callable[[Any], object],
    *,
    training: bool = True,
    state: Sequence[object] = (),
    tokenizer: TokenizerLike | None = None,
    tokens: TokenCount | None = None,
    seconds: Callable[[Any], float] | None = None,
    corpus: object = None,
    limits: Limits = Limits(),  # noqa: B008
    accumulation_steps: int = 1,
    device: DeviceName | None = None,
    memory: str | int | None = None,
    plan_file: PathLike | None = None,
    plan: Plan | None = None,
    world_size: int | None = None,
    min_cut_seconds: float | None = None,
    max_cut_seconds: float | None = None,
    max_batch_seconds: float | None = None,
    max_loss: float = MAX_LOSS,
    split_between_ranks: bool = False,
    progress: bool = True,
) -> Loader:
    """The same DataLoader with the largest batches that fit; ``loader.plan`` is the :class:`Plan`.

    It runs ``step`` on the worst batches that the loader's own dataset and collator make, and then restores the
    model, the optimizer and every random generator. Under DDP, call it on every rank.

    >>> import torch, preflight
    >>> net = torch.nn.Linear(80, 500)
    >>> rows = [torch.zeros(frames, 80) for frames in range(100, 900, 4)]
    >>> loader = torch.utils.data.DataLoader(rows, shuffle=True, collate_fn=torch.nn.utils.rnn.pad_sequence)
    >>> loader = preflight.prepare(loader, lambda batch: net(batch).sum().backward(), memory="20MiB", progress=False)
    >>> loader.plan.confirmed
    True

    :param step: one whole training step on a batch as the loader yields it: forward, backward and the optimizer.
    :param training: False for a validation step. Room is then left for the gradients and the optimizer's state.
    :param state: what a step changes and preflight would not find; as for :class:`Workload`.
    :param tokenizer: as for :func:`scan`. Default: the tokens that rows hold, or the tokenizer that the step uses.
    :param tokens: a function from a cut or row to its count of tokens, for prompts and translations.
    :param seconds: a function from a row to the length of its audio, where preflight cannot find that.
    :param corpus: the manifest of a map-style dataset, in its order; it saves loading every row once.
    :param accumulation_steps: above 1, room is left for the gradients of earlier batches.
    :param device: default: where the model is.
    :param plan_file: where the plan is kept. A restart confirms it, and measures again only if something changed.
    :param plan: an earlier plan, to use as one in ``plan_file`` would be.
    :param max_loss: stop if more than this share of the hours would be left out, beyond what you asked to drop.
    :param split_between_ranks: give each rank its own share of the data, as a DistributedSampler does.

    The other keywords are those of :func:`preflight.run`.
    """
    with ranks.together():
        require_plannable(loader)
        if not callable(step):
            raise InputError(f"step is a {type(step).__name__}, expected a function of one batch.")
        _require_whole_batches(step)
        Workload(step, limits=limits, state=state, accumulation_steps=accumulation_steps)  # checks them before the scan
        if memory is not None:
            parse_bytes(memory)
        request = Request(
            min_cut_seconds=min_cut_seconds,
            max_cut_seconds=max_cut_seconds,
            max_batch_seconds=max_batch_seconds,
            keep_broken_cuts=True,  # in buckets of their own, they make no other batch smaller
        )
        state = [*state, *reach.state_of(step)]
        chosen = resolve_device(_device_of(state) if device is None else device)
        limits = _limits_for(loader, limits, training)
        saved = saved_plan(plan_file) if ranks.rank() == 0 else None
    saved = ranks.gather(plan or saved)[0]

    reading = Reading(
        tokenizer, tokens, seconds, corpus, limits, request, (step, *state), split_between_ranks, training, progress
    )
    watched = Watched(step, state) if training else BesideTraining(step, state, chosen)
    with randomness_restored(reach.generators_in(loader.dataset, loader.collate_fn)), reach.variables_restored(step):
        data: LoaderData = (CutData if is_lhotse(loader) else RowData)(loader, reading)
        workload = Workload(
            watched,
            limits=limits,
            state=state,
            accumulation_steps=accumulation_steps if training else 1,
            batches=data.batches,
            trains=training,
        )
        with watched, _naming_rows(data):
            order = Order(data.corpus, None, chosen, memory, world_size, request, progress)
            result = confirmed_plan(workload, order, saved)
    if training:
        watched.remember(result.profile)
    with ranks.together():
        if ranks.rank() == 0 and plan_file is not None:
            result.to_file(plan_file)
        require_small_loss(result, max_loss)
        planned: Any = data.serving(result)
    if ranks.rank() == 0:
        _announce(result, training, progress)
    planned.plan = result
    return planned


def _require_whole_batches(step: Callable[..., object]) -> None:
    functions = (value for value in reach.reachable([step], 4) if isinstance(value, FunctionType))
    if any(function.__name__ == TRIMMING for function in functions):
        raise InputError(
            f"The step calls {TRIMMING}, which would drop cuts from the planned batches. Remove that call: "
            "every planned batch fits."
        )


def _device_of(state: Sequence[object]) -> torch.device:
    modules = (item for item in state if isinstance(item, torch.nn.Module))
    devices = [tensor.device for module in modules for tensor in module.parameters()]
    usual = devices[0] if devices else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return next((device for device in devices if device.type == "cuda"), usual)


def _limits_for(loader: DataLoader, limits: Limits, training: bool) -> Limits:
    if limits.supervisions == "auto":  # the dataset, not preflight, knows which supervisions it can use
        is_asr = any(kind.__name__ == "K2SpeechRecognitionDataset" for kind in type(dataset_of(loader)).__mro__)
        limits = structs.replace(limits, supervisions="inside" if is_asr else "any")
    if not training:  # too few frames spoil a loss but crash nothing, so they never shrink a dev set
        limits = structs.replace(limits, frames=None)
    return limits.with_transforms(transforms_of(loader)) if is_lhotse(loader) else limits


@contextmanager
def _naming_rows(data: LoaderData) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if data.batches.last_ids and not isinstance(error, PreflightError):
            logger.error(
                "The batch that failed held %s. If the model cannot take such cuts, pass limits=preflight.Limits(...).",
                ", ".join(map(repr, data.batches.last_ids)),
            )
        raise


def _announce(plan: Plan, training: bool, progress: bool) -> None:
    sizes = [bucket.batch_size for bucket in plan.buckets]
    lost = sum(found.count for found in plan.dropped)
    line = (
        f"preflight: {'training' if training else 'validation'} batches of {min(sizes):,} to {max(sizes):,} cuts, "
        f"{plan.forecast.audio_per_step_seconds:,.0f} s of audio a step, in {format_bytes(plan.budget.usable_bytes)}. "
        f"{plan.kept_cuts:,} cuts are kept and {lost:,} left out."
    )
    logger.info(line)
    if progress:
        print(line, file=sys.stderr)
    if not plan.confirmed:
        logger.warning("The largest batches could not be confirmed: their memory varies too much from run to run.")
