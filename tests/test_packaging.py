"""The folder `platform/` is imported as `omtseg`, which needs care."""

import ast
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from omtseg.data.extra import CLINICAL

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


def declared(extras=("clinical",)):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(line for extra in extras for line in project["optional-dependencies"][extra])]
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in map(Requirement, lines)}


def test_every_imported_package_is_declared():
    modules = set()
    for path in (ROOT / "platform").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    providers = packages_distributions()
    others = modules - sys.stdlib_module_names - {"omtseg"}
    imported = {canonicalize_name(providers[module][0]) for module in others}
    assert declared(extras=()).keys() <= imported <= declared().keys()


def test_the_install_command_names_the_whole_clinical_extra():
    assert set(CLINICAL) == declared().keys() - declared(extras=()).keys()


def test_the_tested_versions_are_admitted_and_no_other_release_of_ray():
    pins = (line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    tested = {canonicalize_name(name): Version(version) for name, version in pins}
    assert [name for name, versions in declared().items() if tested[name] not in versions] == []
    neighbours = [f"{tested['ray'].major}.{tested['ray'].minor + step}" for step in (-1, 1)]
    assert list(declared()["ray"].filter(neighbours)) == []
