"""The options that ``scan`` and ``check`` share, and ``--config``."""

import difflib
from collections.abc import Callable
from typing import Any

import click

from preflight.errors import InputError

POSITIVE = click.FloatRange(0, 1e12, min_open=True)
COUNT = click.IntRange(1, 2**40)


class Numbers(click.ParamType):
    name = "A,B,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            items = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
            return tuple(float(item) for item in items)
        except (TypeError, ValueError):
            self.fail(f"{value!r} is not a list of numbers such as 0.9,1.1.", param, ctx)


class RecipeCommand(click.Command):
    """Sets aside what follows ``--``, which click would take for more manifests."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["words"], ctx.meta["recipe_flags"] = (ctx.info_name, *args), args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- RECIPE_FLAGS]"]


def _read_config(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
    """Each key is an option's name; the command line wins."""
    if path is None:
        return
    import yaml

    from preflight.corpus.decoding import check_yaml_size
    from preflight.corpus.lines import BadLine
    from preflight.files import read_text

    text = read_text(path)
    try:
        check_yaml_size(yaml.parse(text, yaml.SafeLoader))
        document = yaml.safe_load(text) or {}
    except BadLine as fault:
        raise fault.located(path) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or error
        raise InputError(f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML ({cause}).") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}, line 1: expected option names with values, such as  memory: 24GiB")
    by_flag = {flag.lstrip("-").replace("-", "_"): param for param in ctx.command.params for flag in param.opts}
    defaults = {}
    for key, value in document.items():
        name = str(key).replace("-", "_")
        line = next((number for number, row in enumerate(text.splitlines(), 1) if row.startswith(f"{key}:")), 1)
        if name == "recipe_flags":
            import shlex

            flags = [str(flag) for flag in value] if isinstance(value, list) else shlex.split(str(value))
            ctx.meta["recipe_flags"] = flags + ctx.meta["recipe_flags"]
        elif name == "options" and isinstance(value, dict):
            ctx.meta["options"] = {str(option): setting for option, setting in value.items()}
        elif name in by_flag and name not in ("config", "manifests"):
            param = by_flag[name]
            if not isinstance(param.type, Numbers):  # as text, so that it is checked as the command line is
                items = [str(item) for item in (value if isinstance(value, list) else [value])]
                value = items if param.multiple else str(value)
            try:
                param.type_cast_value(ctx, value)
            except click.BadParameter as error:
                raise InputError(f"{path}, line {line}: {key}: {error.message}") from None
            defaults[str(param.name)] = value
        else:
            close = difflib.get_close_matches(name, [*by_flag, "options", "recipe_flags"], 1)
            hint = f"Did you mean {close[0]}?" if close else f"See preflight {ctx.info_name} --help."
            raise InputError(f"{path}, line {line}: unknown option {key!r}. {hint}")
    ctx.default_map = defaults


_SHARED = [
    click.argument("manifests", nargs=-1, metavar="MANIFEST..."),
    click.option("--gpu", type=click.IntRange(0), metavar="N", help="Calibrate on this GPU."),
    click.option("--cpu", is_flag=True, help="Calibrate CPU training; says nothing of a GPU."),
    click.option("--profile", metavar="FILE", help="Use a saved profile instead of calibrating."),
    click.option(
        "--model", metavar="SPEC", help="file.py:function, module:function, icefall:DIR, hf:NAME or conformer-SIZE."
    ),
    click.option(
        "--option", "options", multiple=True, metavar="NAME=VALUE", help="For the model, such as precision=bf16."
    ),
    click.option(
        "--memory", metavar="SIZE", help="The card's size, such as 24GiB. Default: the GPU's; 1GiB for --cpu."
    ),
    click.option("--dev", multiple=True, metavar="MANIFEST", help="The validation set; repeat for several."),
    click.option("--tokenizer", metavar="FILE_OR_NAME", help="Default: the model's, or characters."),
    click.option("--text-field", metavar="NAME", help="The column or key of the transcripts, or none."),
    click.option(
        "--duration-field", metavar="NAME[/N]", help="That of the lengths; N make a second, as in samples/16000."
    ),
    click.option("--world-size", type=COUNT, metavar="N", help="GPUs that train together."),
    click.option("--accumulation-steps", type=COUNT, metavar="N", help="Batches whose gradients add up to one update."),
    click.option("--speed-factors", type=Numbers(), help="Speed perturbation after sampling, such as 0.9,1.1."),
    click.option("--min-cut-seconds", type=click.FloatRange(0, 1e12), metavar="S", help="Leave out shorter cuts."),
    click.option("--max-cut-seconds", type=POSITIVE, metavar="S", help="Leave out longer cuts."),
    click.option("--weights", type=Numbers(), help="One for each manifest, as for CutSet.mux."),
    click.option("--dask", metavar="ADDRESS", help="Scan on this Dask scheduler's workers."),
    click.option("--save-profile", metavar="FILE", help="Write the profile, to plan again without a GPU."),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the report."),
    click.option(
        "--config", metavar="FILE", is_eager=True, expose_value=False, callback=_read_config, help="Options, as YAML."
    ),
]


def shared_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_SHARED):
        function = option(function)
    return function
