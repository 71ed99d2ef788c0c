"""The manual's examples and links. A page's `python` blocks run in order; `py` blocks are only shown."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

from sb3_sail import SAIL, ReplaySAIL
from sb3_sail.common.schedules import Decay
from sb3_sail.defaults import DEFAULTS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("name", [name for name, path in PAGES.items() if examples(path)])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(PAGES[name])), name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("algorithm", [SAIL, ReplaySAIL])
def test_every_argument_is_in_the_manual(algorithm):
    text = PAGES["algorithms.md"].read_text(encoding="utf-8")
    names = inspect.signature(algorithm).parameters.keys() - {"_init_setup_model"}
    assert [name for name in names if f"`{name}`" not in text] == []


def written(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {written(part)}" for key, part in value.items()) + "}"
    if isinstance(value, Decay):
        return f"Decay({', '.join(map(written, dataclasses.astuple(value)))})"
    return f"{value:g}" if isinstance(value, float) else str(getattr(value, "__name__", value))


def defaults_table():
    rows = [
        f"| `{name}`, {situation} | {', '.join(f'`{key}`={written(value)}' for key, value in row.items())} |"
        for name, situations in DEFAULTS.items()
        for situation, row in situations.items()
    ]
    return "\n".join(["| row | values |", "| --- | --- |", *rows])


def test_the_manual_has_the_table_of_defaults():
    assert defaults_table() in PAGES["algorithms.md"].read_text(encoding="utf-8"), defaults_table()


def test_the_readmes_links_lead_somewhere():
    targets = re.findall(r"\]\(([^)#:]+)[)#]", PAGES["README.md"].read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []
