"""The code that runs in a user's own interpreter is valid on Python 3.11."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Not from PATH, where a pyenv shim would refuse to run under this project's .python-version.
PYTHON_311 = shutil.which("python3.11", path=os.defpath)
COMPILE_SCRIPT = "import sys\nfor path in sys.argv[1:]: compile(open(path, 'rb').read(), path, 'exec')"


def expand_braces(pattern):
    match = re.fullmatch(r"(.*)\{(.*)\}(.*)", pattern)
    return [match[1] + name + match[3] for name in match[2].split(",")] if match else [pattern]


@pytest.mark.skipif(not PYTHON_311, reason="needs the system's python3.11")
def test_portable_files_compile_on_python_311():
    target_versions = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]["per-file-target-version"]
    for pattern in (expanded for key in target_versions for expanded in expand_braces(key)):
        paths = [path for path in ROOT.glob(pattern) if path.suffix == ".py"]
        assert paths, f"{pattern} matches no Python file"
        result = subprocess.run([PYTHON_311, "-I", "-c", COMPILE_SCRIPT, *paths], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
