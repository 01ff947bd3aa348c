"""Tests the package's imports against its declared dependencies and its layers."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_each_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
    declared = set(map(normalize_name, [*project["dependencies"], *extras]))
    imported = set()
    for path in (ROOT / "service").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(each.name.partition(".")[0] for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    libraries, providers = imported - sys.stdlib_module_names - {"dapr_keepalive"}, packages_distributions()
    assert {name for name in libraries if declared.isdisjoint(map(normalize_name, providers[name]))} == set()


def test_importing_the_kit_loads_no_service_module():
    code = "import sys, dapr_keepalive.kit; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    service_pattern = r"dapr_keepalive\.(core\.(roster|schedule|status)|keeper|rosters|web|app)"
    assert "dapr_keepalive.kit.worker" in loaded_modules and not [
        name for name in loaded_modules if re.match(service_pattern, name)
    ]
