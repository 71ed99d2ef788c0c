"""The ``sb3-sail`` command. Each command imports its work when it runs, so that ``--help`` never waits for torch."""

import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import typer
from gymnasium import Env
from gymnasium.error import DependencyNotInstalled

from sb3_sail.cli.benchmark import benchmark
from sb3_sail.cli.demo import demo
from sb3_sail.cli.evaluate import evaluate
from sb3_sail.cli.inspect import inspect
from sb3_sail.cli.options import ParsingError
from sb3_sail.cli.record import record
from sb3_sail.cli.train import INTERRUPTED, train
from sb3_sail.demonstrations import DemonstrationError
from sb3_sail.experiments.errors import Untrusted, UsageError

app = typer.Typer(
    help="Learn a policy from a few demonstrations, with State Aware Imitation Learning.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (train, evaluate, record, inspect, benchmark, demo):
    app.command()(command)

# The library's remedies name its own arguments.
FLAGS_BY_ARGUMENT = {
    "max_bytes=": "--max-gib",
    "columns=": "--column",
    "observation_keys": "--observation-key",
    "shift=": "--shift",
    "stride=": "--stride",
    "check_fit=": "train --set check_fit=false",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. A user's mistake is one line on standard error."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    group = typer.main.get_command(app)
    try:
        # Typer's own `main` would hide an environment's EOFError or BrokenPipeError.
        with (
            warnings.catch_warnings(),
            group.make_context("sb3-sail", [*arguments], obj=arguments) as context,
        ):
            warnings.showwarning = _show_warning
            group.invoke(context)
        return 0
    except typer.Exit as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except ParsingError as error:
        _print_line("error", error.format_message())
        return 2
    except (UsageError, DemonstrationError, DependencyNotInstalled, OSError, FloatingPointError) as error:
        callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not isinstance(error, DependencyNotInstalled) and any(isinstance(caller, Env) for caller in callers):
            raise  # The environment's own failure needs its traceback.
        _print_line("error", str(error) or type(error).__name__, _remedy(error, arguments))
        return 1


def _remedy(error: Exception, arguments: list[str]) -> str:
    if isinstance(error, Untrusted) or "trusted=" in str(error):
        command = shlex.join(["sb3-sail", *arguments, *getattr(error, "flags", ["--trusted"])])
        return f"{'' if str(error).endswith('.') else '.'} If you trust it, run: {command}"
    flags = [flag for argument, flag in FLAGS_BY_ARGUMENT.items() if argument in str(error)]
    return f" (Here that is {', '.join(flags)}.)" if flags else ""


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    # Gymnasium colours and prefixes its own.
    _print_line("warning", re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message)))


def _print_line(kind: str, message: str, ending: str = "") -> None:
    print(f"{kind}: {' '.join(message.split())}{ending}", file=sys.stderr)
