"""The English for each kind of finding, note and deduction. The fields in braces are its facts."""

from preflight.corpus.findings import Example, Finding
from preflight.memory.budget import Deduction
from preflight.memory.profile import Remedy
from preflight.notes import Facts, Note
from preflight.planning.nothing_fits import NoCutKept, OverBudget
from preflight.units import format_audio, format_bytes, format_seconds, plural, printable

# What was found, reading on from "12 cuts: ", and what to do. Split and Merge are the repairs of preflight fix.
FINDINGS = {
    "invalid_duration": (
        "duration is zero, negative, NaN or infinite{place}",
        "They are left out of the plan. Remove them: one NaN silently turns lhotse's bucketing off.",
    ),
    "text_too_short": (
        "text too short for the audio (under {limit:.2g} tokens/s, median {median:.3g})",
        "The transcript is probably incomplete.",
    ),
    "text_too_long": (
        "text too long for the audio (over {limit:.3g} tokens/s, median {median:.3g})",
        "The segment's times are probably wrong.",
    ),
    "supervision_outside_cut": (
        "a supervision starts before or ends after the cut",
        "lhotse's validate_for_asr stops training at the first one.",
    ),
    "no_supervision": ("no supervision", "Recipes that expect one a cut fail on these."),
    "several_supervisions": (
        "several supervisions",
        "Recipes that expect one a cut need trim_to_supervisions or merge_supervisions.",
    ),
    "unknown_pieces": (
        "the tokenizer turns much of the text into unknown pieces",
        "Check letter case, punctuation and language: real token counts would differ.",
    ),
    "no_text": ("no text", "A missing text breaks lhotse's collation."),
    "short_supervision": (
        "the supervision is shorter than the cut",
        "Zipformer and similar recipes stop at the first one. Use preflight fix with --one-supervision.",
    ),
    "past_source": (
        "the cut reaches past its recording or features",
        "Loading it fails. Check its start and duration, or run preflight fix.",
    ),
    "inconsistent": (
        "its recording ids, channels or lengths contradict each other",
        "lhotse's datasets stop training at the first one. lhotse.validate(cut) names the field.",
    ),
    "assumed_rate": (
        "{name} counts samples, and its audio is not here to give their rate, so {rate} Hz is assumed",
        "For another rate, add an option such as --duration-field {field}/8000.",
    ),
    "duplicate_id": (
        "id already used by an earlier cut",
        "Make the ids unique: K2SpeechRecognitionDataset rejects a batch that holds one twice.",
    ),
    "mixed_sampling_rates": ("{odd}, while most cuts have {usual}", "Resample to one rate; a batch cannot mix them."),
    "mixed_feature_sizes": (
        "{odd}, while most cuts have {usual}",
        "Extract all features with one configuration; a batch cannot mix them.",
    ),
    "lhotse_refuses": (
        "lhotse itself would refuse {what}",
        "The figures here are right, but clean the file before training.",
    ),
    "label_past_vocabulary": (
        "a label past the model's vocabulary of {limit}",
        "Check that the tokenizer is the model's own.",
    ),
    "other_features": (
        "features other than the {num_features} every {frame_shift:g} s of most cuts",
        "Extract all features with one configuration; a batch cannot mix them.",
    ),
    "long_with_little_text": (
        "very long, with too little text for the audio",
        "Keeping them would make every batch over a tenth smaller. To keep them all the same: --keep-broken-cuts.",
    ),
    "short_with_much_text": (
        "far too much text for the audio (over {limit:.3g} tokens/s)",
        "Keeping them would make every batch over a tenth smaller. To keep them all the same: --keep-broken-cuts.",
    ),
    "below_min_cut_seconds": ("shorter than your {limit:g} s", "Merge"),
    "above_max_cut_seconds": ("longer than your {limit:g} s", "Split"),
    "too_short_for_model": ("shorter than the {seconds} that the model needs", "Merge"),
    "too_long_for_model": ("longer than the {seconds} that the model takes", "Split"),
    "too_many_tokens": ("more than the {limit} tokens that the model takes", "Split"),
    "too_few_frames": (
        "more tokens than the model has frames for, so the loss is infinite",
        "Drop them, or let preflight fix set them aside.",
    ),
    "cannot_fit": ("cannot fit even alone{reach}", "Split"),
    "past_length_limit": ("at least as long as a cut that cannot fit", "Split"),
}

NOTES = {
    "text": "{text}",  # an integration's own words, or from a file of format version 1
    "no_validation_step": "No validation step was measured; it is sized as a training step.",
    "dev_limits_max_duration": "The dev set, not training, limits --max-duration: recipes use one value for both.",
    "buffer_can_stall": "buffer_size is less than a batch for each bucket, so with drop_last an epoch can end early.",
    "over_budget": "A batch can need more memory than the GPU has.",
    "cuts_crash": "The model or the dataset fails on {cuts:,} of the cuts. If you filter those out, add --filtered.",
    "duplicate_ids": "Ids are repeated in {cuts:,} of the cuts, and lhotse's dataset fails on a batch with both.",
    "buckets_never_fill": "With drop_last, {share:.0%} of the audio is in buckets that never fill a batch.",
    "epoch_loses_much": "With drop_last, an epoch can leave out {share:.0%} of the audio.",
    "more_buckets_than_dev_cuts": "Validation uses --num-buckets too, and fails with more than its {cuts} cuts.",
    "checkpoint_not_indexed": "lhotse 2 cannot save this sampler unless the manifest has an index, so a script that "
    "saves it stops at the first checkpoint. Use plan.sampler, or load the manifest with CutSet.from_file and make "
    "its index with: lhotse index jsonl FILE",
    "checkpoint_sampler_kind": "lhotse 2 cannot save this kind of sampler, so a script that saves it stops at the "
    "first checkpoint. Use plan.sampler.",
    "checkpoint_one_rank_only": "lhotse 2 loads this sampler's state only on the GPU that saved it, so resuming in the "
    "middle of an epoch fails. Resume at the start of one, or use plan.sampler.",
    "checkpoint_skips_files": "With manifests joined by +, lhotse 2 skips the later ones when it resumes in the middle "
    "of an epoch. Resume at the start of one, or use plan.sampler.",
    "short_cut_fails": "The model fails on a cut of {limit:g} s alone ({cause}).",
    "many_tokens_fail": "The model fails on more than {limit} tokens ({cause}).",
    "fits_with_expandable_segments": (
        "This run has CUDA's default allocator, which wastes memory when shapes change. With {setting} in the "
        "environment these batches should fit: set it and check again."
    ),
    "more_with_expandable_segments": (
        "This run has CUDA's default allocator, which wastes memory when shapes change. With {setting} in the "
        "environment, max_duration {max_duration} should fit: set both and check again."
    ),
    "batch_ceiling": "Batch size is limited by more than memory: {shape} failed with: {cause}",
    "no_optimizer_step": "No torch optimizer stepped in train_step, so no optimizer state is counted.",
    "never_held": "Its worst batches still surprised after {rounds} rounds: peaks vary too wildly.",
}

DEDUCTIONS = {
    "cuda_context": "CUDA context",
    "cuda_context_and_nccl": "CUDA context and NCCL",
    "nccl": "NCCL",
    "ddp_buckets": "DDP buckets",
}


def _fill(template: str, facts: Facts) -> str:
    seconds = format_seconds(float(facts.get("seconds") or 0))
    shown = {
        "seconds": seconds,
        "reach": f" (this GPU takes up to {seconds})" * bool(facts.get("seconds")),
        "place": f" ({facts.get('place')})" * bool(facts.get("place")),
    }
    return template.format_map(facts | shown)


def note_text(note: Note) -> str:
    return _fill(NOTES[note.kind], note.facts)


def deduction_name(deduction: Deduction) -> str:
    return DEDUCTIONS.get(deduction.kind, deduction.kind.replace("_", " "))


def finding_summary(found: Finding) -> str:
    return str(found.facts.get("summary") or _fill(FINDINGS[found.kind][0], found.facts))


def finding_advice(found: Finding) -> str:
    advice = str(found.facts.get("advice") or FINDINGS[found.kind][1])
    if "sound_cuts" not in found.facts:
        return advice
    good, audio = int(found.facts["sound_cuts"] or 0), format_audio(float(found.facts["sound_seconds"] or 0))
    repair = f"{advice} {plural(good, 'cut')} with preflight fix to keep {audio}."
    drop = f"Drop {plural(found.count - good, 'cut')} whose text does not match the audio."
    return " ".join([repair] * (good > 0) + [drop] * (good < found.count))


def example_text(cut: Example, id_width: int) -> str:
    length = "no finite duration" if cut.seconds is None else format_seconds(cut.seconds)
    return f"{printable(cut.id, id_width)} ({length}" + (f", {plural(cut.words, 'word')})" if cut.words else ")")


def ranking(remedies: tuple[Remedy, ...]) -> str:
    if not remedies:
        return "Checkpointing, mixed precision, freezing and a light optimizer are all in use or do not apply."
    results = (
        f"{r.name}: " + (f"failed with {r.failure}" if r.failure else f"{r.batch_size or 'none'}") for r in remedies
    )
    return f"The batch size measured with each remedy, best first: {'; '.join(results)}."


def no_cut_kept(error: NoCutKept) -> str:
    causes = [f"{plural(found.count, 'cut')}: {finding_summary(found)}" for found in error.dropped]
    return f"No cut can be trained on. {'; '.join(causes) or 'No duration is valid'}."


def over_budget(error: OverBudget) -> str:
    helps = over_budget_helps(error)
    return " ".join(over_budget_causes(error)) + f" What would help: {'; '.join(helps)}." * bool(helps)


def over_budget_causes(error: OverBudget) -> list[str]:
    """The verdict, and then the sentences that explain it."""
    model, budget, measured = error.model, error.budget, error.remedies
    optimizer = f"optimizer state {format_bytes(model.optimizer_bytes)}"
    parts = [
        f"weights {format_bytes(model.weight_bytes)}",
        f"gradients {format_bytes(model.gradient_bytes)}",
        optimizer if _has_state(error) else "optimizer state that did not fit (Adam's is twice the gradients)",
    ]
    fixed = model.weight_bytes + model.gradient_bytes + model.optimizer_bytes
    need = f"needs {format_bytes(error.needed_bytes)}" if error.needed_bytes else "runs out of memory"
    step = "validation" if error.in_validation else "a training step"
    step += " on one short cut" if measured is None else " on one clip"
    taken = ", ".join(f"{format_bytes(item.bytes)} {deduction_name(item)}" for item in budget.deductions)
    return [
        f"Nothing fits: {step} {need}, and {format_bytes(max(budget.usable_bytes, 0))} can be used.",
        *[f"Of the {format_bytes(budget.card_bytes)} in all, the rest is for: {taken}."] * bool(taken),
        f"The fixed cost of {model.name} is {format_bytes(fixed)}: {', '.join(parts)}.",
        *([] if measured is None else [ranking(measured)]),
    ]


def over_budget_helps(error: OverBudget) -> list[str]:
    model, budget, measured = error.model, error.budget, error.remedies
    fixed = model.weight_bytes + model.gradient_bytes + model.optimizer_bytes
    helps = ["a larger GPU", "a smaller model or frozen layers", "an optimizer with less state"]
    if measured is not None:
        shorter = [f"clips shorter than {format_seconds(error.seconds)}"] if error.seconds else []
        helps = [] if any(remedy.batch_size for remedy in measured) else ["a larger GPU", "a smaller model", *shorter]
    elif fixed + (0 if _has_state(error) else 2 * model.gradient_bytes) < 0.7 * budget.usable_bytes:
        helps = ["mixed precision", "gradient checkpointing", "shorter cuts (preflight fix)", *helps[:2]]
    if budget.is_shared:
        holders = ", ".join(f"{held.name} (pid {held.pid}, {format_bytes(held.bytes)})" for held in budget.holders)
        helps.insert(0, f"freeing the GPU of {holders or 'its other processes'}")
    return helps


def _has_state(error: OverBudget) -> bool:
    return error.needed_bytes is not None or error.model.optimizer_bytes > 0.1 * error.model.gradient_bytes
