"""``--model hf:NAME``: the real architecture with random weights, built from its configuration and processor."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace

import torch
from msgspec import structs

from preflight.corpus import hf_tokenizers
from preflight.corpus.tokenizers import TokenizerLike, as_tokenizer
from preflight.errors import InputError
from preflight.integrations.hf.architecture import Architecture
from preflight.integrations.hf.setup import Arguments, TrainerSetup
from preflight.integrations.hf.steps import TrainerParts, configure, transformers
from preflight.integrations.hf.tuning import TrainerWorkload, workload_for
from preflight.probing.meter import DeviceName, resolve_device
from preflight.probing.precision import PRECISIONS


def hf_workload(
    name: str,
    device: DeviceName = "cpu",
    tokenizer: TokenizerLike | None = None,
    precision: str = "fp32",
    gradient_checkpointing: bool = False,
    optimizer: str | None = None,
    freeze_feature_encoder: bool = False,
    freeze_encoder: bool = False,
    vocabulary: int | None = None,
    beams: int | None = None,
    streaming: bool = False,
    resamples: bool = False,
) -> TrainerWorkload:
    """A Hugging Face model as a :class:`preflight.Workload`, set up as the Trainer would.

    >>> workload = preflight.hf.workload("openai/whisper-tiny", precision="bf16")
    >>> workload.limits.max_tokens
    448

    :param name: a model's name on the Hub, or its folder. No weights are read.
    :param tokenizer: default: the model's, or characters if it has none.
    :param optimizer: a value of ``TrainingArguments.optim``. Default: the Trainer's.
    :param freeze_feature_encoder: the convolutions of wav2vec2 and its relatives.
    :param freeze_encoder: Whisper's whole encoder.
    :param vocabulary: output symbols. Default: the configuration's or, for CTC, the tokenizer's.
    :param beams: for a seq2seq model, evaluation generates with this many (default 1), or with 0 only takes the loss.
    :param streaming: the data is only a sample of what the Trainer will stream.
    :param resamples: the dataset already brings the audio to the model's rate.
    """
    switches = {"freeze_feature_encoder": freeze_feature_encoder, "freeze_encoder": freeze_encoder}
    others = {"gradient_checkpointing": gradient_checkpointing, "streaming": streaming, "resamples": resamples}
    _check_options(precision, others | switches, vocabulary, beams)
    device = resolve_device(device)
    counter = hf_tokenizers.load(name) if tokenizer is None else as_tokenizer(tokenizer)
    pieces = counter.vocabulary_size if counter else None
    architecture = _build(name, device, vocabulary, pieces)
    model = architecture.model
    if architecture.is_seq2seq and not pieces:
        raise InputError(f"{name} has no tokenizer, and its labels are not characters. Give one with --tokenizer.")
    if beams and not architecture.is_seq2seq:
        raise InputError(f"beams is for a model that generates, and {name} is a CTC model. Leave it out.")
    frozen = [method for method, chosen in switches.items() if chosen]
    for method in frozen:
        if not hasattr(model, method):
            other = "".join(f" It has {other}." for other in switches if hasattr(model, other))
            raise InputError(f"{name} has no {method}. Leave that option out.{other}")

    defaults = default_arguments()
    if "use_cache" in defaults:  # as the Trainer sets it, since transformers 5
        model.config.use_cache = defaults["use_cache"]
    trainer = object.__new__(transformers.Trainer)
    vars(trainer).update(model=model, args=SimpleNamespace(**defaults), optimizer=None, optimizer_cls_and_kwargs=None)
    parts = TrainerParts(architecture, trainer, device)
    setup = describe_setup(
        parts,
        precision=precision,
        checkpointing=bool(gradient_checkpointing),
        optimizer=optimizer or defaults["optim"],
        streams=bool(streaming),
        resamples=bool(resamples),
        frozen=frozen[0] if frozen else None,
        beams=int(architecture.is_seq2seq) if beams is None else beams,
        sampling_arguments={} if architecture.window_seconds or streaming else grouping_arguments(),
    )
    configure(parts, setup)
    return workload_for(parts, setup, f"hf:{name}", as_tokenizer(counter))


def default_arguments() -> dict[str, object]:
    """The fields of the installed ``TrainingArguments``."""
    return {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}


def grouping_arguments() -> Arguments:
    renamed = "train_sampling_strategy" in default_arguments()
    return {"train_sampling_strategy": "group_by_length"} if renamed else {"group_by_length": True}


def checkpointing_argument() -> str:
    return "activation_checkpointing" if "activation_checkpointing" in default_arguments() else "gradient_checkpointing"


def describe_setup(parts: TrainerParts, precision: str, beams: int, **choices: object) -> TrainerSetup:
    architecture = parts.architecture
    described = TrainerSetup(
        precision="fp32" if precision == "fp16" and parts.device.type == "cpu" else precision,  # as accelerate does
        beams=beams,
        is_seq2seq=architecture.is_seq2seq,
        input_name=architecture.input_name,
        input_seconds=architecture.input_seconds(),
        inputs=architecture.input_bytes(),
        outputs=architecture.output_bytes(generates=beams > 0),
        checkpointing_argument=checkpointing_argument(),
        default_optimizer=str(default_arguments()["optim"]),
        transformers_version=transformers.__version__,
    )
    return structs.replace(described, **choices)


def _check_options(precision: str, switches: dict[str, bool], vocabulary: int | None, beams: int | None) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}, expected one of {', '.join(PRECISIONS)}.")
    for option, value in switches.items():
        if value not in (True, False):
            raise InputError(f"{option} is {value!r}, expected true or false.")
    for option, number, least in (("vocabulary", vocabulary, 3), ("beams", beams, 0)):
        if number is not None and not (type(number) is int and number >= least):
            raise InputError(f"{option} is {number!r}, expected a whole number, {least} or more.")


def _build(name: str, device: torch.device, vocabulary: int | None, pieces: int | None) -> Architecture:
    folder = hf_tokenizers.local_folder(name)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{name}: cannot read its configuration and feature extractor ({hf_tokenizers.first_line(error)}). "
            "Save both the model and its processor there, with save_pretrained."
        ) from None
    if type(config) in transformers.MODEL_FOR_CTC_MAPPING:
        family = transformers.AutoModelForCTC
        config.vocab_size = vocabulary or pieces or config.vocab_size
        if not config.vocab_size:
            raise InputError(f"{name} has no vocabulary yet. Give --tokenizer, or --option vocabulary=N.")
    elif type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        family, decoder = transformers.AutoModelForSpeechSeq2Seq, getattr(config, "decoder", config)
        if (vocabulary or decoder.vocab_size) < decoder.vocab_size:
            raise InputError(f"vocabulary is {vocabulary}, but {name} needs its own {decoder.vocab_size} or more.")
        decoder.vocab_size = vocabulary or decoder.vocab_size
    else:
        raise InputError(
            f"{name} is a {config.model_type} model, neither CTC nor speech-to-text seq2seq. Give its Trainer to "
            "preflight.hf.prepare, which measures your own batches."
        )
    with device:
        model = family.from_config(config)
    # from_pretrained can leave every weight trainable, even Whisper's position table.
    return Architecture(model.to(device, torch.float32).requires_grad_(), extractor)
