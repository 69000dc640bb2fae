"""All that is particular to one framework is in its folder here. This table is the only place that lists them."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any, NamedTuple

from preflight.corpus.corpus import Corpus
from preflight.corpus.formats.datasets import is_dataset
from preflight.corpus.scanner import scan
from preflight.corpus.sources import Scannable
from preflight.corpus.tokenizers import TokenizerLike, tokenizer_for
from preflight.memory.profile import Profile
from preflight.planning.plan import Plan
from preflight.report.advice import Advice
from preflight.report.invocation import Invocation


class Framework(NamedTuple):
    """Names inside the framework's folder, which is imported only when it is used."""

    workload: str  # a function of what follows the prefix in --model
    advice: str  # a subclass of Advice
    scan_dataset: str | None = None  # a function that measures a dataset's rows as the model will see them


FRAMEWORKS = {
    "icefall": Framework("recipe:recipe_workload", "advice:RecipeAdvice"),
    "hf": Framework("workload:hf_workload", "advice:TrainerAdvice", "reading:scan_for"),
    "nemo": Framework("workload:nemo_workload", "advice:NemoAdvice"),
}


def supplied(framework: str | None, part: str) -> Any:
    name = getattr(FRAMEWORKS.get(framework or ""), part, None)
    return name and resolve_name(f"{__name__}.{framework}.{name}")


def advice_class(profile: Profile) -> type[Advice]:
    return supplied(profile.framework, "advice") or Advice


def advice_for(plan: Plan, plan_path: str | None = None, invocation: Invocation | None = None) -> Advice:
    return advice_class(plan.profile)(plan, plan_path, invocation or Invocation())


def scan_for(plan: Plan, data: Scannable | Corpus, tokenizer: TokenizerLike | None) -> Corpus:
    if isinstance(data, Corpus):
        return data
    if is_dataset(data) and (scan_dataset := supplied(plan.profile.framework, "scan_dataset")):
        return scan_dataset(plan, data, tokenizer)
    return scan(data, tokenizer=tokenizer_for(plan.token_unit, tokenizer, "The plan"))
