"""A plan as edits to an icefall recipe, and the command that trains it."""

from __future__ import annotations

import math
import os
import sys
import textwrap
from collections.abc import Iterable

from msgspec import structs

from preflight.integrations.icefall.command import Recipe, TrainCommand
from preflight.integrations.icefall.script import OOM_CHECK, STATE, Place, Script
from preflight.memory.profile import Profile
from preflight.planning.keep import KeepRule
from preflight.planning.plan import TighterLimits
from preflight.planning.verdict import ASKED_FOR
from preflight.report import paste, wording
from preflight.report.advice import Advice, gain
from preflight.report.invocation import Invocation
from preflight.report.recommendation import Option, Step
from preflight.report.stock import StockRun
from preflight.units import format_seconds

# Flags need the smallest edit, so they are recommended until preflight's sampler has this many times their audio.
POOR_FLAGS, POOR_FLAGS_FOR_A_TAIL = 3.0, 2.0
TAIL_SHARE, TAIL_GAIN = 0.12, 1.5  # a tail is this share of the hours at most, and costs flags this factor
MAX_LOSS = 0.02
INDENT = "    "


class RecipeAdvice(Advice):
    cuts_variable = "train_cuts"

    def options(self) -> list[Option]:
        sampler, flags = self.sampler_option(), self.stock_option("flags", "flags alone")
        arguments = self.stock_option("arguments", "lhotse's arguments")
        poor = POOR_FLAGS if self._tail is None else POOR_FLAGS_FOR_A_TAIL
        is_enough = flags is not None and not self.cannot_checkpoint and gain(sampler, flags) < poor
        order = [flags, sampler] if is_enough else [sampler, flags]
        return [option for option in (*order, None if self._is_weighted else arguments) if option]

    def causes(self) -> list[str]:
        causes, plan = super().causes(), self.plan
        if self.ranked[0].name != "sampler" or self.cannot_checkpoint:
            return causes
        if plan.flags is None:
            return [*causes, "No value of --max-duration is safe for these cuts, so let preflight choose the batches."]
        if tail := self._tail:
            lengths = f"{tail.max_cut_seconds:g} s to {format_seconds(plan.max_cut_seconds)}"
            why = f"lhotse can add any of the {tail.lost_cuts:,} cuts of {lengths} to a batch that is nearly full"
        elif any(note.kind == "dev_limits_max_duration" for note in plan.notes):
            why = "validation uses the same --max-duration, and the dev set has long cuts"
        elif plan.budget.world_size > 2:
            why = (
                f"on {plan.budget.world_size} GPUs lhotse merges an epoch's last batches without checking their size, "
                "and --drop-last would lose too much of this corpus"
            )
        else:
            why = "one --max-duration must suit both the shortest and the longest cuts"
        return [*causes, f"Flags alone give {wording.audio_against(self.ranked[1], self.ranked[0])}: {why}."]

    def alternative(self) -> Option | None:
        """Where a tail of long cuts spoils the flags, splitting those cuts is what mends them."""
        tail, corpus = self._tail, self.plan.corpus
        if tail is None or corpus is None or self.ranked[0].name != "sampler" or self.cannot_checkpoint:
            return super().alternative()
        if (
            command := paste.fix_with(corpus, ["--max-cut-seconds", f"{tail.max_cut_seconds:g}"], self.invocation)
        ) is None:
            return super().alternative()
        summary = (
            f"To keep lhotse's sampler, split the cuts over {tail.max_cut_seconds:g} s. Flags then give about "
            f"{tail.flags_audio_per_step_seconds or 0:,.0f} s of audio in each batch."
        )
        step = Step("Scan the result of this (add --align if the cuts have no word times):", command, "", "sh")
        return Option("fix", "split cuts", (step,), summary=summary)

    @property
    def _is_weighted(self) -> bool:
        return self.plan.profile.model.loaders.sampler == "weighted"

    @property
    def _tail(self) -> TighterLimits | None:
        """The few long cuts that hold the flags down, if there are such."""
        plan = self.plan
        audio = plan.flags.forecast.audio_per_step_seconds if plan.flags else 0.0
        for price in sorted(plan.prices, key=lambda price: price.lost_seconds):
            helps = (price.flags_audio_per_step_seconds or 0) > TAIL_GAIN * audio
            is_small = price.lost_seconds < TAIL_SHARE * plan.kept_seconds
            if helps and is_small and price.min_cut_seconds == plan.min_cut_seconds:
                return price
        return None

    @classmethod
    def stock_steps(cls, run: StockRun, invocation: Invocation) -> list[Step]:
        recipe, settings = _recipe_of(run.profile), run.settings
        script, command = Script(recipe.script), TrainCommand(recipe, run.budget, invocation)
        if run.profile.setup is None and not script.is_recipe:
            return super().stock_steps(run, invocation)
        edits = [_filter_step(script, "train_dl", run.keep, run), _filter_step(script, "valid_dl", run.dev_keep, run)]
        if run.name == "flags":
            loaders, values = run.profile.model.loaders, paste.flag_values(settings)
            flags = {flag: str(value) for flag, value in values.items() if flag in recipe.sampler_flags}
            now = structs.asdict(run.current) if run.current else loaders.defaults
            names = [flag[2:].replace("-", "_") for flag in values if flag not in flags]
            if lacking := [
                f"{key}={getattr(settings, key)}" for key in names if getattr(settings, key) != now.get(key)
            ]:
                edits.append(Step("In the recipe's data module, give the training sampler:", ", ".join(lacking)))
            dev, own = run.dev_settings, loaders.dev_max_duration
            if dev is not None and (run.current or (own is not None and (dev.max_duration or own) < own)):
                text = "In the recipe's data module, give the validation sampler:"
                edits.append(Step(text, f"max_duration={dev.max_duration}"))
        else:
            flags = {}
            calls = [paste.sampler_call(settings, "cuts_train", "train_sampler")]
            calls += [paste.sampler_call(run.dev_settings, "cuts_valid", "valid_sampler")] if run.dev_settings else []
            edits.append(Step("In the data module, make the samplers like this:", "\n".join(calls), "arguments"))
        resume, why = _resume(command, is_safe=False)
        train = command.text(flags | resume, with_allocator=True)
        name = "flags" if run.name == "flags" else ""
        return [*_last_line_first(edits), Step(f"Train{run.holds_for}{why}:", train, name, "sh")]

    @classmethod
    def planning_step(cls, scan: Invocation) -> Step:
        if scan:
            return Step("Get the edits for preflight's sampler:", scan.changed({}), "", "sh")
        return Step("In place of preflight.icefall.check, call preflight.icefall.sampler, as in docs/icefall.md.")

    def sampler_option(self) -> Option:
        plan = self.plan
        recipe = _recipe_of(plan.profile)
        script, command = Script(recipe.script), TrainCommand(recipe, plan.budget, self.invocation)
        edits = [
            _replacing(script, script.oom_check(), f"the call of {OOM_CHECK}", self._sampler_code(script), "sampler"),
            self._request_step(script),
        ]
        if loading := script.state_loading():
            call = textwrap.fill(loading.code, paste.WIDTH - 4, subsequent_indent=INDENT, break_long_words=False)
            edits.append(_replacing(script, loading, "", call))
        dev = plan.validation
        resume, why = _resume(command, is_safe=True)
        if plan.profile.model.loaders.dev_buckets is None and plan.num_buckets and dev and dev.kept_cuts < 1000:
            resume["--num-buckets"] = str(plan.num_buckets)  # validation takes it, and needs a cut for each
        train = Step(f"Train{why}:", command.text(resume, with_allocator=False), "", "sh")
        return Option("sampler", "preflight's sampler", (*_last_line_first(edits), train), plan.forecast)

    def _sampler_code(self, script: Script) -> str:
        arguments = ["model", "train_dl", "optimizer", "params=params", "compute_loss=compute_loss"]
        arguments += [f"{name}={name}" for name in (*script.loss_arguments(), "valid_dl") if script.has(name)]
        arguments += [f"state={STATE}"] * script.has(STATE)
        if memory := self.invocation.value("--memory"):
            arguments.append(f"memory={memory!r}")
        if (share := self._unasked_share) > MAX_LOSS:
            arguments.append(f"max_loss={min(math.ceil(share * 110) / 100, 1):g}")
        if cap := self.plan.request.max_batch_seconds:
            arguments.append(f"max_batch_seconds={cap:g}")
        call = f"sampler = preflight.icefall.sampler({', '.join(arguments)})"
        return "\n".join(
            [
                "import preflight",
                textwrap.fill(call, paste.WIDTH - 4, subsequent_indent=INDENT, break_long_words=False),
                "train_dl = preflight.icefall.with_sampler(train_dl, sampler)",
                "params.max_duration = sampler.equivalent_max_duration",
            ]
        )

    @property
    def _unasked_share(self) -> float:
        """Of the hours, in training or validation. Past a limit the sampler stops, unless it is told to go on."""
        plans = filter(None, (self.plan, self.plan.validation))
        lost = ((sum(f.seconds for f in one.dropped if f.kind not in ASKED_FOR), one.kept_seconds) for one in plans)
        return max(seconds / (seconds + kept) for seconds, kept in lost)

    def _request_step(self, script: Script) -> Step | None:
        """The sampler plans for the cuts that it is given, so the recipe's filter gives way to the user's limits."""
        request, old = self.plan.request, script.length_filter("train_dl")
        if request.min_cut_seconds is None and request.max_cut_seconds is None:
            return _deleting(script, old)
        place = old or script.before_loader("train_dl")
        cuts = place.variable if place else "train_cuts"
        bounds = (request.min_cut_seconds, "c.duration", request.max_cut_seconds)
        test = " <= ".join(str(part) for part in bounds if part is not None)
        return _replacing(script, place, "the length filter", f"{cuts} = {cuts}.filter(lambda c: {test})")

    def validation_sentence(self) -> str:
        if self.plan.validation is None:
            return "The recipe validates with the same --max-duration. To check that too, add --dev FILE."
        return wording.validation_sentence(self.plan)


def _recipe_of(profile: Profile) -> Recipe:
    """A profile that was measured inside ``train.py`` has no setup: the recipe is the program that is running."""
    if profile.setup is None:
        return Recipe(script=sys.argv[0], flags=tuple(sys.argv[1:]), sampler_flags=("--max-duration",))
    return profile.setup.read(Recipe)


def _filter_step(script: Script, loader: str, keep: KeepRule | None, run: StockRun) -> Step | None:
    """The recipe's own filter must go even where none is needed: the settings were chosen for all the cuts."""
    old, is_dev = None if run.current else script.length_filter(loader), loader == "valid_dl"
    if keep is None:
        return None if is_dev else _deleting(script, old)
    place = old or script.before_loader(loader)
    cuts = place.variable if place else "valid_cuts" if is_dev else "train_cuts"
    code = paste.filter_code(cuts, keep, run.profile.token_unit)
    what = "the filter of the dev cuts" if is_dev else "the length filter"
    return _replacing(script, place, what, code, "dev_filter" if is_dev else "filter")


def _deleting(script: Script, place: Place | None) -> Step | None:
    if place is None:
        return None
    return Step(f"In {_name(script)}, delete {place} ({place.code}): no such filter is needed.", edit=place.edit)


def _replacing(script: Script, place: Place | None, what: str, code: str, name: str = "") -> Step:
    if place is None:
        return Step(f"In {_name(script)}, in place of {what}:", textwrap.indent(code, INDENT), name)
    where = f"replace {place}{f' ({what})' * bool(what)} with" if place.edit.lines else f"add before {place}"
    return Step(f"In {_name(script)}, {where}:", textwrap.indent(code, place.indent), name, edit=place.edit)


def _name(script: Script) -> str:
    return os.path.normpath(script.path)


def _last_line_first(steps: Iterable[Step | None]) -> list[Step]:
    """So that no edit moves the lines that a later one names. The file is named once."""
    ordered = sorted(filter(None, steps), key=lambda step: -step.edit.first_line if step.edit else 0)
    for number, step in enumerate(ordered[1:], 1):
        if step.edit is not None:
            ordered[number] = structs.replace(step, text="Then " + step.text.split(".py, ", 1)[1])
    return ordered


def _resume(command: TrainCommand, is_safe: bool) -> tuple[dict[str, str | None], str]:
    """``--start-batch`` gives a stock sampler the checkpoint's old limit back. ``is_safe``: preflight's ignores it."""
    if not command.start_batch:
        return {}, ""
    epoch = command.next_epoch()
    if is_safe and (epoch or 1) == 1:  # and there is no finished epoch to go back to
        return {}, ""
    values = {"--start-batch": None, "--start-epoch": str(epoch) if epoch else None}
    why = "" if is_safe else ", which would restore the old --max-duration"
    if epoch is None:
        return values, f" without --start-batch{why}. To resume, add --start-epoch and the epoch that crashed"
    return values, f" from the start of epoch {epoch}, not with --start-batch{why}"
