"""Saved profiles and plans of earlier format versions, brought to the current one."""

from typing import Any

FORMAT_VERSION = 2

Document = dict[str, Any]


def migrate(kind: str, version: int, document: Document) -> Document:
    if version == 1:
        (_plan_from_1 if kind == "plan" else _profile_from_1)(document)
    return document


def _profile_from_1(profile: Document) -> None:
    profile["notes"] = _as_notes(profile.get("notes", ()))
    if trainer := profile.get("limits", {}).pop("trainer", None):
        profile["limits"] |= {"min_eval_seconds": trainer.pop("min_eval_seconds", 0.0), "resamples": True}
        profile["setup"] = {"framework": "hf", "values": trainer}
    if recipe := profile["model"].pop("recipe", None):
        sampler, ranks = "bucketing" if recipe.get("bucketing", True) else "simple", recipe.pop("world_size", 1)
        profile["model"]["loaders"] = {"sampler": sampler, "world_size": ranks, "saves_sampler": True}
        profile["setup"] = {"framework": "icefall", "values": recipe}


def _plan_from_1(plan: Document) -> None:
    _profile_from_1(plan["profile"])
    plan["notes"] = _as_notes(plan.get("notes", ()))
    for deduction in plan["budget"]["deductions"]:
        deduction["kind"] = deduction.pop("name").lower().replace(" ", "_")
    for found in plan["dropped"]:
        found["facts"] = {"summary": found.pop("summary"), "advice": found.pop("advice")}
    plan["keep"]["gives_up_longer"] = any(found["kind"] == "past_length_limit" for found in plan["dropped"])
    if plan.get("validation"):
        _plan_from_1(plan["validation"])


def _as_notes(sentences: list[str]) -> list[Document]:
    return [{"kind": "text", "facts": {"text": sentence}} for sentence in sentences]
