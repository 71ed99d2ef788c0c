"""The manual's examples and links. A page's `python` blocks run in order; `py` blocks are only shown."""

import inspect
import re
from pathlib import Path

import pytest

from sb3_sail import SAIL, ReplaySAIL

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


def test_the_readmes_links_lead_somewhere():
    targets = re.findall(r"\]\(([^)#:]+)[)#]", PAGES["README.md"].read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []
