"""The folder `platform/` is imported as `omtseg`, which needs care."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_platform_never_shadows_the_standard_library():
    assert not (ROOT / "platform/__init__.py").exists()


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT / "platform") for path in (ROOT / "platform").rglob("*.py")}
    assert set(listed) == {".".join(("omtseg", *folder.parts)) for folder in folders}


def test_the_wheel_holds_every_file(tmp_path):
    shutil.copytree(ROOT / "platform", tmp_path / "platform", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True, capture_output=True
    )
    packed = set(zipfile.ZipFile(next((tmp_path / "dist").iterdir())).namelist())
    source = tmp_path / "platform"
    assert {f"omtseg/{path.relative_to(source)}" for path in source.rglob("*") if path.is_file()} <= packed


def test_help_imports_nothing_heavy():
    code = "import sys, omtseg.cli; print({'torch', 'ray', 'numpy', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"
