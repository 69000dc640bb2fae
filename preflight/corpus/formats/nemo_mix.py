"""NeMo's ``input_cfg``: a YAML list of datasets and groups of them, with weights. Each dataset becomes one input."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from preflight.corpus import decoding
from preflight.corpus.fields import Fields
from preflight.corpus.inputs import Input, shard_paths
from preflight.corpus.lines import BadLine, LineFile
from preflight.errors import InputError

MAX_DEPTH = 20
_PATH_KEYS = ("manifest_filepath", "shar_path", "cuts_path")
_TYPES = ("nemo", "nemo_tarred", "lhotse", "lhotse_shar", "parquet")


def expand(given: Input) -> list[Input]:
    """The datasets of a mix, or else the input itself."""
    is_mix = given.path.lower().endswith((".yaml", ".yml")) and not given.parts
    if not (is_mix and any(f"{key}:".encode() in given.head for key in ("input_cfg", *_PATH_KEYS))):
        return [given]
    config = _load(given.path)
    if isinstance(config, Mapping) and not any(config.get(key) for key in ("input_cfg", *_PATH_KEYS)):
        raise InputError(
            f"{given.name}: a configuration, with no input_cfg at its top level. Name the manifests that it lists, "
            "or a YAML file that holds only the list under input_cfg."
        )
    return inputs_of(config, given.path, given.fields)


def inputs_of(config: object, origin: str, fields: Fields) -> list[Input]:
    """``config`` is the list under ``input_cfg``, or what holds it, such as ``train_ds``. ``origin`` is its file."""
    group = config if isinstance(config, Mapping) else {"input_cfg": config}
    try:
        inputs = list(_datasets(group, origin, fields, group.get("reweight_temperature"), 1.0, 0))
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        cause = error if isinstance(error, InputError) else f"not laid out as NeMo's input_cfg ({error})."
        raise InputError(f"{origin}: {cause}") from None
    if len(inputs) == 1:
        inputs[0].weight = None
    return inputs


def _datasets(
    item: Mapping[str, Any], origin: str, fields: Fields, temperatures: Any, share: float, depth: int
) -> Iterator[Input]:
    """A dataset's share is the product of its own in its group, and its groups' in theirs."""
    fields = replace(fields, text=item.get("text_field") or fields.text)
    if (members := item.get("input_cfg")) is None:
        if (kind := item.get("type", "nemo")) not in _TYPES:
            raise InputError(
                f"a dataset of type {kind} is not audio that preflight reads. It reads {', '.join(_TYPES)}."
            )
        yield from _listed(item, origin, fields, share)
        return
    if depth > MAX_DEPTH:
        raise InputError(f"groups are nested past the limit of {MAX_DEPTH} levels. Check that none includes itself.")
    members = _load(_found(members, origin)) if isinstance(members, str) else members
    temperature = temperatures[depth] if isinstance(temperatures, list) else temperatures
    weights = _shares([member.get("weight") for member in members], 1 if temperature is None else temperature)
    for member, weight in zip(members, weights):
        yield from _datasets(member, origin, fields, temperatures, share * weight, depth + 1)


def _listed(item: Mapping[str, Any], origin: str, fields: Fields, share: float) -> Iterator[Input]:
    """One path, a list of them that is read as one, or a list of ``[path, weight]``."""
    key = next((key for key in _PATH_KEYS if item.get(key)), None)
    if key is None:
        raise InputError(f"a dataset has none of {', '.join(_PATH_KEYS)}. Give it one.")
    if key != "manifest_filepath":
        fields = Fields()  # NeMo, too, takes the text of lhotse cuts from their supervisions
    value = item[key]["cuts"] if isinstance(item[key], Mapping) else item[key]
    entries = [[entry] if isinstance(entry, str) else entry for entry in ([value] if isinstance(value, str) else value)]
    inputs = [Input(_found(entry[0], origin), len(entries), fields) for entry in entries]
    weights = [entry[1] if len(entry) > 1 else None for entry in entries]
    if len(inputs) > 1 and not any(weights):
        parts = [part for given in inputs for part in given.parts or [given]]
        inputs, weights = [Input.of_parts(", ".join(given.name for given in inputs), parts)], [None]
    for given, weight in zip(inputs, _shares(weights, 1)):
        given.weight = share * weight
        yield given


def _shares(weights: list[Any], temperature: float) -> list[float]:
    if not weights:
        raise InputError("a group is empty. Remove it.")
    if all(weight is None for weight in weights):
        return [1 / len(weights)] * len(weights)
    if not all(type(weight) in (int, float) and 0 < weight < math.inf for weight in weights):
        raise InputError(f"the weights of a group are {weights}. Give each member a number above 0, or none a weight.")
    tempered = [weight**temperature for weight in weights]
    return [weight / sum(tempered) for weight in tempered]


def _found(path: str, origin: str) -> str:
    """NeMo starts from the current folder. That of the YAML file is tried next."""
    if "${" in path or path == "???":
        raise InputError(f"{path} is filled in by OmegaConf. Write the path out, or name the manifests themselves.")
    beside = os.path.join(os.path.dirname(origin), path)
    exists = [os.path.exists(one) or os.path.exists(next(shard_paths(one))) for one in (path, beside)]
    return beside if exists == [False, True] else path


def _load(path: str) -> Any:
    with LineFile(path) as file:
        try:
            return decoding.yaml_value(file.text())
        except BadLine as fault:
            raise fault.located(path) from None
