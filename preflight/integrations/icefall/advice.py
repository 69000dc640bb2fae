"""A plan as edits to an icefall recipe, and the command that trains it."""

from __future__ import annotations

import math
import sys
from functools import partial

from msgspec import structs

from preflight.integrations.icefall import edits
from preflight.integrations.icefall.command import Recipe, TrainCommand
from preflight.integrations.icefall.script import STATE, Script
from preflight.memory.profile import Profile
from preflight.planning.verdict import ASKED_FOR
from preflight.report import paste, poor_flags
from preflight.report.advice import Advice
from preflight.report.invocation import Invocation
from preflight.report.recommendation import Option, Step
from preflight.report.stock import StockRun
from preflight.samplers.losses import MAX_LOSS


class RecipeAdvice(Advice):
    cuts_variable = "train_cuts"

    def options(self) -> list[Option]:
        """Flags need the smallest edit, so they come first unless they are poor."""
        plan, sampler = self.plan, self.sampler_option()
        if self._is_weighted and StockRun.of(plan, "arguments").keep is not None:
            return [sampler]  # weights go by a cut's place in the manifest, which a filter would shift
        flags = self.stock_option("flags", "flags alone")
        arguments = None if self._is_weighted else self.stock_option("arguments", "lhotse's arguments")
        order = [sampler, flags] if self.cannot_checkpoint or poor_flags.are_poor(plan) else [flags, sampler]
        return [option for option in (*order, arguments) if option]

    def causes(self) -> list[str]:
        return super().causes() + ["These steps keep the recipe's sampling weights."] * self._is_weighted

    def alternative(self) -> Option | None:
        """Where a tail of long cuts spoils the flags, splitting those cuts is what mends them."""
        tail, corpus = poor_flags.long_tail(self.plan), self.plan.corpus
        if tail and corpus and poor_flags.are_poor(self.plan) and not (self.cannot_checkpoint or self._is_weighted):
            limit, audio = f"{tail.max_cut_seconds:g}", tail.flags_audio_per_step_seconds or 0
            if command := paste.fix_with(corpus, ["--max-cut-seconds", limit], self.invocation):
                summary = f"Or split the cuts over {limit} s, and flags alone give about {audio:,.0f} s."
                text = "Run this (add --align if the cuts have no word times), and scan the result:"
                return Option("fix", "split cuts", (Step(text, command, "", "sh"),), summary=summary)
        return super().alternative()

    @classmethod
    def stock_steps(cls, run: StockRun, invocation: Invocation) -> list[Step]:
        recipe = _recipe_of(run.profile)
        script, command = Script(recipe.script), TrainCommand(recipe, run.budget, invocation)
        if run.profile.setup is None and not script.is_recipe:
            return super().stock_steps(run, invocation)
        # The recipe's own filter goes even where none is needed: a plan's settings are for all its cuts.
        unit = run.profile.token_unit
        steps, keeps_old = [], run.current is not None or run.profile.model.loaders.sampler == "weighted"
        for loader, keep in (("train_dl", run.keep), ("valid_dl", run.dev_keep)):
            if keep or loader == "train_dl":
                code_for = keep and partial(paste.filter_code, keep=keep, unit=unit, encode=_encode(script))
                steps += edits.filtering(script, loader, code_for or None, keeps_old)
        values = paste.flag_values(run.settings) if run.name == "flags" else {}
        flags = {flag: str(value) for flag, value in values.items() if flag in recipe.sampler_flags}
        steps += _data_module_steps(run, [flag[2:].replace("-", "_") for flag in values if flag not in flags])
        resume, why = _resume(command, is_safe=False)
        train = command.text(flags | resume, with_allocator=True)
        text = f"Train{why or run.holds_for}:"
        return [*edits.last_line_first(steps), Step(text, train, "flags" * (run.name == "flags"), "sh")]

    @classmethod
    def planning_step(cls, scan: Invocation) -> Step:
        if scan:
            return Step("Get the edits for preflight's sampler:", scan.changed({}), "", "sh")
        return Step("In place of preflight.icefall.check, call preflight.icefall.sampler, as in docs/icefall.md.")

    def sampler_option(self) -> Option:
        plan, recipe = self.plan, _recipe_of(self.plan.profile)
        script, command = Script(recipe.script), TrainCommand(recipe, plan.budget, self.invocation)
        steps = [edits.replacing(script, script.oom_check(), "the OOM check", self._sampler_code(script), "sampler")]
        if loading := script.state_loading():
            steps.append(edits.replacing(script, loading, "train_dl", edits.wrapped_call(loading.code)))
        if not self._is_weighted:  # it plans for the cuts that it is given, so only the user's own limits stay
            test = self._asked_for
            steps += edits.filtering(
                script, "train_dl", (lambda cuts: f"{cuts} = {cuts}.filter({test})") if test else None
            )
        steps = [structs.replace(step, name="") if step.name == "filter" else step for step in steps]
        flags, why = _resume(command, is_safe=True)
        loaders, dev = plan.profile.model.loaders, plan.validation
        if dev and loaders.dev_buckets is None and dev.kept_cuts < (loaders.defaults.get("num_buckets") or 0):
            flags["--num-buckets"] = str(max(dev.kept_cuts, 2))  # validation takes it, and needs a cut for each
        train = Step(f"Train{why}:", command.text(flags, with_allocator=False), "", "sh")
        return Option("sampler", "preflight's sampler", (*edits.last_line_first(steps), train), plan.forecast)

    def _sampler_code(self, script: Script) -> str:
        arguments = ["model", "train_dl", "optimizer", "params=params", "compute_loss=compute_loss"]
        arguments += [f"{name}={name}" for name in (*script.loss_arguments(), "valid_dl") if script.has(name)]
        arguments += [f"state={STATE}"] * script.has(STATE)
        if memory := self.invocation.value("--memory"):
            arguments.append(f"memory={memory.replace(' ', '')!r}")
        if (share := self._unasked_share) > MAX_LOSS:
            arguments.append(f"max_loss={min(math.ceil(share * 110) / 100, 1):g}")
        if cap := self.plan.request.max_batch_seconds:
            arguments.append(f"max_batch_seconds={cap:g}")
        lines = ["import preflight"]
        lines += [f"train_dl.sampler.filter({self._asked_for})"] * bool(self._is_weighted and self._asked_for)
        lines.append(edits.wrapped_call(f"sampler = preflight.icefall.sampler({', '.join(arguments)})"))
        lines.append("train_dl = preflight.icefall.with_sampler(train_dl, sampler)")
        return "\n".join([*lines, "params.max_duration = sampler.equivalent_max_duration"])

    @property
    def _is_weighted(self) -> bool:
        return self.plan.profile.model.loaders.sampler == "weighted"

    @property
    def _asked_for(self) -> str | None:
        """The user's limits on length, as a function."""
        low, high = self.plan.request.min_cut_seconds, self.plan.request.max_cut_seconds
        test = " <= ".join(str(part) for part in (low, "c.duration", high) if part)
        return f"lambda c: {test}" if low or high else None

    @property
    def _unasked_share(self) -> float:
        """Of the hours, in training or validation. Past a limit the sampler stops, unless it is told to go on."""
        plans = filter(None, (self.plan, self.plan.validation))
        lost = ((sum(f.seconds for f in one.dropped if f.kind not in ASKED_FOR), one.kept_seconds) for one in plans)
        return max(seconds / (seconds + kept) for seconds, kept in lost)


def _recipe_of(profile: Profile) -> Recipe:
    """A profile that was measured inside ``train.py`` has no setup: the recipe is the program that is running."""
    if profile.setup is None:
        return Recipe(script=sys.argv[0], flags=tuple(sys.argv[1:]), sampler_flags=("--max-duration",))
    return profile.setup.read(Recipe)


def _encode(script: Script) -> str | None:
    """How the recipe's ``run`` can turn a text into tokens."""
    ways = {"sp": "sp.encode({})", "graph_compiler": "graph_compiler.texts_to_ids([{}])[0]"}
    ways |= {name: name + ".encode({})" for name in ("tokenizer", "sentencepiece_processor")}
    return next((code for name, code in ways.items() if name in script.loss_arguments()), None)


def _data_module_steps(run: StockRun, without_flag: list[str]) -> list[Step]:
    """For the settings that no flag of the recipe reaches."""
    loaders, dev = run.profile.model.loaders, run.dev_settings
    if run.name == "arguments":
        calls = [paste.sampler_call(run.settings, "cuts_train", "train_sampler")]
        calls += [paste.sampler_call(dev, "cuts_valid", "valid_sampler")] if dev else []
        return [Step("In the recipe's data module, make the samplers like this:", "\n".join(calls), "arguments")]
    steps, wanted = [], structs.asdict(run.settings)
    now = structs.asdict(run.current) if run.current else loaders.defaults
    if changes := [f"{name}={wanted[name]}" for name in without_flag if wanted[name] != now.get(name)]:
        steps.append(Step("In the recipe's data module, give the training sampler:", ", ".join(changes)))
    if dev is not None and (run.current or (dev.max_duration or math.inf) < (loaders.dev_max_duration or 0)):
        text = "In the recipe's data module, give the validation sampler:"
        steps.append(Step(text, f"max_duration={dev.max_duration}"))
    return steps


def _resume(command: TrainCommand, is_safe: bool) -> tuple[dict[str, str | None], str]:
    """``--start-batch`` gives a stock sampler the checkpoint's old limit back. ``is_safe``: preflight's ignores it."""
    if not command.start_batch:
        return {}, ""
    epoch = command.next_epoch()
    if is_safe and (epoch or 1) == 1:  # and there is no finished epoch to go back to
        return {}, ""
    values = {"--start-batch": None, "--start-epoch": str(epoch) if epoch else None}
    why = "" if is_safe else ": resuming in the middle of an epoch would restore the old --max-duration"
    if epoch is None:
        return values, f" from the start{why}. To resume, add --start-epoch and the epoch that crashed"
    return values, f" from the start of epoch {epoch}{why.replace(': ', ', since ')}"
