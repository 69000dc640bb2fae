"""Training and validation steps of an icefall recipe, from the objects that its ``run`` builds."""

from __future__ import annotations

import copy
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lhotse import MonoCut, SupervisionSegment
from lhotse.dataset import CutConcatenate

from preflight.errors import InputError
from preflight.integrations.icefall.data_module import trims_batches
from preflight.integrations.icefall.text import TextMaker, recipe_tokenizer
from preflight.memory.limits import FrameRule, Limits, Supervisions
from preflight.memory.shape import Shape
from preflight.probing.precision import grad_scaler
from preflight.probing.prober import isolate
from preflight.probing.snapshot import Snapshot
from preflight.probing.workload import Workload

Batch = dict[str, Any]  # as lhotse's datasets make it

LATE_BATCH_COUNT = 100_000  # past the end of every schedule in Zipformer
CTC_SPARE_FRAMES = 2  # icefall's own filter keeps these

# Flags that do not change a step's memory. Any other that differs makes a saved profile stale.
_HARMLESS = re.compile(
    r"^(start|num_(epochs|buckets|workers|samples)|best|cur|lr|keep|save|log(?!it)|reset|valid|average|print|ref|scan|"
    r"full_libri|enable_(musan|spec_aug)|shuffle|seed|subset|master|world|tensorboard|drop_last|buffer|bucketing|"
    r"weighted|max_(duration|cuts)|batch_idx|on_the_fly|return_cuts|input_strategy|train_loss|inf_check|env_info|"
    r"bpe_|finetune_ckpt|allowed_excess)|_(dir|lr|path|scale)$"
)
NO_TRIMMING = 1e9  # as allowed_excess_duration_ratio

WAYS_IN = (
    "Add preflight.prepare to the script, which works with any recipe (docs/icefall.md), or write a Workload and pass "
    "--model my_model.py:workload (docs/models.md)."
)


def mismatch(name: str, missing: str) -> InputError:
    return InputError(f"{name}: {missing}. {WAYS_IN}")


class RecipeSteps:
    """``values`` are the recipe's variables by name; ``compute_loss`` gets those that it has a parameter for.

    ``frame_shift`` is that of the stored features; where ``dataset`` computes them, its extractor's is used.
    """

    def __init__(
        self,
        name: str,
        compute_loss: Callable[..., Sequence[Any]],
        values: Mapping[str, Any],
        dataset: object = None,
        frame_shift: float | None = None,
    ) -> None:
        self.name, self.compute_loss = name, compute_loss
        parameters = inspect.signature(compute_loss).parameters
        for needed in ("batch", "is_training"):
            if needed not in parameters:
                raise mismatch(name, f"its compute_loss has no parameter {needed}")
        required = [key for key, value in parameters.items() if value.default is value.empty and value.kind < 2]
        for needed in dict.fromkeys(["params", "model", "optimizer", *required]):
            may_be_none = needed in values and needed not in ("params", "model", "optimizer", "sp")
            if values.get(needed) is None and not may_be_none and needed not in ("batch", "is_training"):
                raise mismatch(name, f"a step needs {needed}, and there is no variable or argument of that name")
        self.model, self.optimizer = values["model"], values["optimizer"]
        self.params = copy.copy(values["params"])  # so that training's own batch count stays as it is
        if "feature_dim" not in self.params:
            raise mismatch(name, "its params have no feature_dim, so its input is not a feature matrix")
        self._flags = dict(self.params)
        if trims_batches(compute_loss):  # or a probe would be cut down, and read far too low
            self.params.update(allowed_excess_duration_ratio=NO_TRIMMING, max_duration=round(NO_TRIMMING))
        given = {**values, "params": self.params}
        self._arguments = {
            key: given[key] for key in parameters if key in given and key not in ("batch", "is_training")
        }
        self.device = next(self.model.parameters()).device
        self.tokenizer, symbols = recipe_tokenizer(self._arguments)
        self._text = TextMaker(self.tokenizer, symbols)
        extractor = getattr(getattr(dataset, "input_strategy", None), "extractor", None)
        self.computes_features = extractor is not None
        frame_shift = getattr(extractor, "frame_shift", frame_shift)
        if frame_shift is not None and not 0 < frame_shift < 1:
            raise InputError(f"frame_shift is {frame_shift}, expected seconds, such as 0.0125.")
        self._frame_rate = 1 / frame_shift if frame_shift else 1000 / self.params.get("frame_shift_ms", 10)
        halved = self.params.get("use_autocast", self.params.get("use_fp16", False))
        self._dtype = self.params.get("dtype", torch.float16) if halved else None
        self.scaler = grad_scaler(self._dtype is not None and self.device.type == "cuda")
        self._probes = 0

    def batch_of(self, frames: Sequence[int], texts: Sequence[str]) -> Batch:
        """The layout of lhotse's K2SpeechRecognitionDataset and AudioTaggingDataset, with random features."""
        count, seconds = len(frames), max(frames) / self._frame_rate
        supervision = SupervisionSegment("probe", "probe", 0.0, seconds, text=texts[0])
        return {
            "inputs": torch.randn(count, max(frames), self.params["feature_dim"], device=self.device),
            "supervisions": {
                "text": list(texts),
                "audio_event": ["0"] * count,
                "sequence_idx": torch.arange(count, dtype=torch.int32),
                "start_frame": torch.zeros(count, dtype=torch.int32),
                "num_frames": torch.tensor(frames, dtype=torch.int32),
                "cut": [MonoCut("probe", 0.0, seconds, 0, [supervision])] * count,
            },
        }

    def train_on(self, batch: Batch) -> None:
        self.model.train()
        # The recipes' autocast is CUDA's, and does nothing on a CPU.
        halved = self._dtype is not None and self.device.type == "cuda"
        with torch.autocast("cuda", self._dtype) if halved else nullcontext():
            loss = self.compute_loss(**self._arguments, batch=batch, is_training=True)[0]
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def validate_on(self, batch: Batch) -> None:
        """Outside autocast, as the recipes validate."""
        self.model.eval()
        self.compute_loss(**self._arguments, batch=batch, is_training=False)

    def set_batch_count(self, count: int) -> None:
        self.params["batch_idx_train"] = count
        for module in self.model.modules():
            if hasattr(module, "batch_count"):
                module.batch_count = count

    def workload(self, transforms: Sequence[object] = ()) -> Workload:
        self._choose_text()
        supervisions = self._supervisions()
        if supervisions.startswith("one") and any(isinstance(one, CutConcatenate) for one in transforms):
            raise InputError(
                f"{self.name}: its model takes one supervision a cut, and fails on concatenated cuts. "
                "Train with --concatenate-cuts 0."
            )
        frames = self._subsampling()
        shortest = 0.0 if frames is None else (frames.offset + frames.stride - 0.5) / frames.rate
        if frames is not None and self.params.get("use_ctc", False):
            offset = frames.offset + CTC_SPARE_FRAMES * frames.stride
            frames = FrameRule(rate=frames.rate, offset=offset, stride=frames.stride, count_repeats=True)
        size, known = self.params.get("vocab_size"), self.tokenizer and self.tokenizer.vocabulary_size
        limits = Limits(
            min_cut_seconds=max(shortest, 0.0),
            frames=frames if self.tokenizer else None,
            vocabulary=size if self.tokenizer and size and (not known or known > size) else None,
            supervisions=supervisions,
            num_features=self.params["feature_dim"],
            frame_shift=1 / self._frame_rate,
            resamples=self.computes_features,
        )
        return Workload(
            train_step=self._probe,
            eval_step=lambda shape: self.validate_on(self._batch(shape)),
            tokenizer=self.tokenizer,
            limits=limits,
            state=[self.model, self.optimizer, self.scaler],
            transforms=transforms,
            name=self.name,
            settings=self._settings(),
        )

    def _settings(self) -> dict[str, object]:
        plain = {key: value for key, value in self._flags.items() if isinstance(value, bool | int | float | str)}
        # Some recipes do not compute a loss whose scale is 0.
        settings = {k: v for k, v in plain.items() if not _HARMLESS.search(k) or (k.endswith("loss_scale") and not v)}
        return settings | ({} if math.isclose(self._frame_rate, 100) else {"frame_rate": round(self._frame_rate, 6)})

    def _supervisions(self) -> Supervisions:
        """Found by giving the recipe a batch with a supervision too many, and one with short supervisions."""
        if self.tokenizer is None:
            return "any"
        if not self._takes(supervisions=2, frames=120):  # calibration will show the error
            return "auto"
        if not self._takes(supervisions=2, frames=111):
            return "one_whole"
        return "inside" if self._takes(supervisions=3, frames=120) else "one"

    def _takes(self, supervisions: int, frames: int) -> bool:
        """For two cuts of 120 frames."""
        with self._leaving_no_trace():
            batch = self.batch_of([120] * supervisions, [self._text.of_length(2)] * supervisions)
            batch["inputs"] = batch["inputs"][:2]
            batch["supervisions"]["sequence_idx"].clamp_(max=1)
            batch["supervisions"]["num_frames"].fill_(frames)
            try:
                self.validate_on(batch)
            except Exception:
                return False
        return True

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        snapshot = Snapshot(self.device)
        try:
            snapshot.add(self.model)
            isolate(snapshot, snapshot.modules)
            yield
        finally:
            snapshot.restore()

    def _batch(self, shape: Shape) -> Batch:
        frames = math.ceil(round(shape.seconds * self._frame_rate, 6))
        return self.batch_of([frames] * shape.cuts, [self._text.of_length(max(shape.tokens, 1))] * shape.cuts)

    def _probe(self, shape: Shape) -> None:
        # Zipformer's random penalties fire most at the start of its schedules, so most probes are early ones.
        self._probes += 1
        self.set_batch_count(LATE_BATCH_COUNT if self._probes % 3 == 0 else 0)
        for name, module in self.model.named_modules():
            if hasattr(module, "mem_cutoff"):  # a Balancer skips itself while memory is higher than it is used to
                module.mem_cutoff.cutoff = math.inf
            # The front end has the largest tensors and so few penalties that training often fires them all at once.
            if "encoder_embed" in name and type(module).__name__ in ("Balancer", "Whiten"):
                vars(module)["prob"] = 1.0
        for group in self.optimizer.param_groups:
            group["lr"] = 1e-9  # random batches must not make the weights diverge
        self.train_on(self._batch(shape))

    def _choose_text(self) -> None:
        """Some recipes normalise text inside ``compute_loss``, which can leave fewer tokens than were made."""
        model = getattr(self.model, "module", self.model)
        while self.tokenizer is not None:
            _, named, _ = self._run_until(model, [100], tokens=20, before=True)
            if not hasattr(named.get("y"), "tolist") or len(named["y"].tolist()[0]) >= 20:
                return
            self._text.give_up_choice()

    def _subsampling(self) -> FrameRule | None:
        """Read from the lengths that the encoder returns for a batch of every length in a range."""
        encoder = getattr(getattr(self.model, "module", self.model), "encoder", None)
        if not isinstance(encoder, torch.nn.Module):
            return None
        frames = list(range(148, 99, -1))
        output = self._run_until(encoder, frames, tokens=2)[2]
        parts = output if isinstance(output, tuple | list) else ()
        lengths = [
            part for part in parts if isinstance(part, torch.Tensor) and part.ndim == 1 and len(part) >= len(frames)
        ]
        found = lengths[0][: len(frames)].tolist() if lengths else [0]  # CR-CTC doubles the batch
        if found[0] == found[-1]:
            return None
        stride = round((frames[0] - frames[-1]) / (found[0] - found[-1]))
        offset = max(given - stride * (length + 1) + 1 for given, length in zip(frames, found))
        return FrameRule(rate=self._frame_rate, offset=int(offset), stride=stride)

    def _run_until(
        self, module: torch.nn.Module, frames: list[int], tokens: int, before: bool = False
    ) -> tuple[Any, ...]:
        """A module's arguments, keyword arguments and output in a validation step, which leaves no trace."""

        def stop(_: object, given: object, named: object, output: object = None) -> None:
            raise _Reached(given, named, output)

        register = module.register_forward_pre_hook if before else module.register_forward_hook
        try:
            with self._leaving_no_trace(), register(stop, with_kwargs=True):
                self.validate_on(self.batch_of(frames, [self._text.of_length(tokens)] * len(frames)))
        except _Reached as reached:
            return reached.args
        except (KeyError, AttributeError) as error:
            if isinstance(error, AttributeError) and "No such attribute" not in str(error):  # lhotse's words
                raise
            field = str(error).removeprefix("No such attribute: ")
            raise mismatch(self.name, f"its compute_loss reads {field}, which lhotse's speech batches lack") from error
        return (), {}, None


class _Reached(BaseException):
    """Ends the forward pass early, past a recipe's ``except Exception``."""
