"""The flags that several commands share, and what they build."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sb3_sail.demonstrations.readers.options import DEFAULT_MAX_BYTES
from sb3_sail.experiments.arguments import parse_assignments
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.sources import DemonstrationSource

if TYPE_CHECKING:
    from sb3_sail.experiments.tasks import Task
    from sb3_sail.experiments.trust import Trust

# Typer does not export the parent of its parsing errors.
ParsingError: Any = typer.BadParameter.__base__
GIB = 2**30
DEFAULT_MAX_GIB = DEFAULT_MAX_BYTES / GIB
# NumPy takes no seed from 2**32 up, and episodes count up from the one given.
MAX_SEED = 2**31

Env = Annotated[str | None, typer.Option(metavar="ID", help="A Gymnasium id, such as Hopper-v5.")]
EnvArgs = Annotated[
    list[str] | None,
    typer.Option("--env-arg", metavar="NAME=VALUE", help="An argument of the environment. Repeatable."),
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import this, and let files name it. Repeatable."),
]
Wrappers = Annotated[
    list[str] | None,
    typer.Option("--wrapper", metavar="CLASS[={ARG: VALUE}]", help="Wrap the environment in module.Class. Repeatable."),
]
FrameStack = Annotated[
    int | None, typer.Option(min=1, help="Observations that the policy sees at once.  [default: 1; Atari: 4]")
]
FirstEpisodes = Annotated[int | None, typer.Option("--episodes", min=1, help="Use only the first N demonstrations.")]
Trusted = Annotated[bool, typer.Option("--trusted", help="Run any code that the files hold or name.")]
MaxGib = Annotated[float, typer.Option(min=0, help="Refuse demonstrations that unpack to more than this many GiB.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAMES", help="A table's columns, as in observations=x,y. Repeatable."),
]
Mask = Annotated[str | None, typer.Option(metavar="NAME", help="Read only the episodes of this robomimic mask.")]
ObservationKeys = Annotated[
    list[str] | None,
    typer.Option("--observation-key", metavar="KEY", help="Read only these keys, in this order. Repeatable."),
]
Endings = Annotated[
    str | None,
    typer.Option(metavar="HOW", help="How all episodes ended: terminated or cut-off.  [default: inferred]"),
]
Shift = Annotated[int, typer.Option(help="Give each observation the action of the row this many later.")]
Stride = Annotated[int, typer.Option(min=1, help="Rows of the recording for each step of the environment.")]
Checkpoint = Annotated[
    int | None, typer.Option(metavar="STEPS", help="Use the run's checkpoint at this step; 0 is the cloned policy.")
]
Stochastic = Annotated[bool, typer.Option("--stochastic", help="Sample actions, not the likeliest.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Cores for simulators, and for a CNN.  [default: all]")]
Steps = Annotated[
    int | None,
    typer.Option(min=0, help="Environment steps; 0 only clones.  [default: the preset's, or fewer if it settles]"),
]
Device = Annotated[str, typer.Option(help="Torch device.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]


def make_trust(context: typer.Context) -> "Trust":
    from sb3_sail.experiments.trust import Trust

    return Trust(tuple(context.params["imports"] or ()), context.params["trusted"])


def make_task(context: typer.Context) -> "Task":
    from sb3_sail.experiments.tasks import Task

    given = context.params
    imports, wrappers = (tuple(given[name] or ()) for name in ("imports", "wrappers"))
    return Task(given["env"], parse_assignments(given["env_args"]), imports, given["frame_stack"], wrappers)


def make_source(locations: list[str], context: typer.Context) -> DemonstrationSource:
    given = context.params
    # Not read as YAML: a column may well be called 1, on or null.
    names: dict[str, Any] = {}
    for assignment in given["columns"] or ():
        role, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"expected --column ROLE=NAMES, got {assignment!r}")
        names[role] = text.split(",") if "," in text else text or None
    chosen = {name: given[name] for name in ("mask", "endings", "shift", "stride")}
    chosen["observation_keys"] = list(given["observation_keys"] or ())
    return DemonstrationSource(tuple(locations), given["episodes"], given["max_gib"] * GIB, names, **chosen)


def given_flags(context: typer.Context) -> dict[str, str]:
    """The flags that the user typed, by the names of their parameters."""
    flags = {}
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name and parameter.opts[0].startswith("-") and source and source.name == "COMMANDLINE":
            flags[parameter.name] = parameter.opts[0]
    return flags


def refuse_flags(context: typer.Context, names: set[str], reason: str) -> None:
    """Refuse flags that would otherwise be ignored."""
    if flags := [flag for name, flag in given_flags(context).items() if name in names]:
        raise UsageError(f"{', '.join(flags)} cannot be used {reason}")


def print_json(data: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so they become null."""
    print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None)))


def say(line: str) -> None:
    print(line, flush=True)
