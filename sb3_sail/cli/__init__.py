"""The ``sb3-sail`` command. Each command imports its work when it runs, so that ``--help`` never waits for torch."""

import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer
from gymnasium.error import DependencyNotInstalled

from sb3_sail.cli.benchmark import benchmark
from sb3_sail.cli.evaluate import evaluate
from sb3_sail.cli.inspect import inspect
from sb3_sail.cli.record import record
from sb3_sail.cli.train import train
from sb3_sail.demonstrations import DemonstrationError
from sb3_sail.experiments.errors import UsageError

app = typer.Typer(
    help="Learn a policy from a few demonstrations, with State Aware Imitation Learning.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (train, evaluate, record, inspect, benchmark):
    app.command()(command)

# Typer does not export the parent of its parsing errors.
ParsingError: Any = typer.BadParameter.__base__
# The library's remedies name its own arguments.
FLAGS_BY_ARGUMENT = {"trusted=": "--trusted", "max_bytes=": "--max-gib", "columns=": "--column"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. A user's mistake is one line on standard error."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return app(arguments or ["--help"], prog_name="sb3-sail", standalone_mode=False, obj=arguments) or 0
        except ParsingError as error:
            _print_line("error", error.format_message())
            return 2
        except (UsageError, DemonstrationError, DependencyNotInstalled, OSError, FloatingPointError) as error:
            flags = [flag for argument, flag in FLAGS_BY_ARGUMENT.items() if argument in str(error)]
            _print_line("error", f"{error} (Here that is {', '.join(flags)}.)" if flags else str(error))
            return 1


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    # Gymnasium colours and prefixes its own.
    _print_line("warning", re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message)))


def _print_line(kind: str, message: str) -> None:
    print(f"{kind}: {' '.join(message.split())}", file=sys.stderr)
