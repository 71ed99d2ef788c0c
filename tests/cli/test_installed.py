"""The wheel, installed away from the checkout. Its dependencies are those of the running environment."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from sb3_sail.experiments.run_folder import RunFolder

ROOT = Path(__file__).parents[2]


def run(*arguments, **kwargs):
    done = subprocess.run(arguments, capture_output=True, text=True, **kwargs)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_installed_wheel_trains_from_the_bundled_demonstration(tmp_path, quick):
    # Built from a copy, since setuptools leaves files in the tree that it builds.
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "sb3_sail", source / "sb3_sail", ignore=shutil.ignore_patterns("__pycache__"))
    package_files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert package_files <= set(archive.namelist())
    shutil.rmtree(source)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import sb3_sail; print(sb3_sail.__file__)", **elsewhere)
    arguments = f"train --env Hopper-v5 --demos bundled:hopper --steps 32 {quick} --out run".split()
    assert "Demonstrator's return" in run(site / "bin" / "sb3-sail", *arguments, **elsewhere)
    assert RunFolder(tmp_path / "run").evaluations()[-1]["steps"] == 32
