"""The ``preflight`` command: parse, call, print. Nothing heavy is imported until a subcommand runs."""

import atexit
import errno
import gc
import importlib
import io
import signal
import sys
import threading
import traceback
from typing import Any

import click

from preflight import __version__
from preflight.errors import PreflightError
from preflight.units import printable

COMMANDS = ("scan", "check", "fix", "explain")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"preflight.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")
        if threading.current_thread() is threading.main_thread():
            # A scheduler's SIGTERM cleans up as Ctrl-C does.
            before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, before))
        atexit.register(gc.freeze)  # or Python spends a twentieth of a second on collecting garbage as it exits
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except PreflightError as error:
            click.echo("\n".join(map(printable, f"Error: {error}".split("\n"))), err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                sys.stdout = io.StringIO()  # or Python would try to write the rest at exit, and fail again
                where = error.filename or "the output"
                click.echo(
                    printable(f"Error: cannot write {where}: {error.strerror}. Free space and run again."), err=True
                )
                ctx.exit(2)
            # The model's own failure, shown as itself. Python's exit code 1 would read as "unsafe settings".
            traceback.print_exc()
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="preflight")
def main() -> None:
    """Batch settings for speech training that never run out of memory.

    Exit codes: 0 done and safe, 1 unsafe settings or nothing fits, 2 bad input or usage.
    """
