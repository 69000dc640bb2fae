"""A plan as the command of an icefall recipe."""

import shlex

from msgspec import Struct

from preflight.planning.settings import SamplerSettings
from preflight.report import paste
from preflight.report.advice import Advice


class Recipe(Struct, frozen=True, kw_only=True):
    """The values of an icefall profile's setup."""

    script: str
    flags: tuple[str, ...] = ()  # the user's, without those that the plan sets
    sampler_flags: tuple[str, ...] = ()  # which of the plan's flags the recipe has


class RecipeAdvice(Advice):
    cuts_variable = "train_cuts"

    def flags(self, settings: SamplerSettings) -> str:
        assert self.plan.profile.setup is not None
        recipe, values = self.plan.profile.setup.read(Recipe), paste.flag_values(settings)
        known = "".join(f" {flag} {value}" for flag, value in values.items() if flag in recipe.sampler_flags)
        lines = [shlex.join(["python", paste.as_path(recipe.script), *recipe.flags]) + " \\\n   " + known]
        for flag in values.keys() - recipe.sampler_flags:
            name = flag[2:].replace("-", "_")
            lines.append(f"# The recipe has no {flag}: set {name}={getattr(settings, name)} in its data module.")
        return "\n".join(lines)
