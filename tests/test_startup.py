"""Entry points do not import the packages that they do not use."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "expected_module", "unused_modules"),
    [
        (["-m", "coevolve.cli", "--help"], "argparse", {"django", "httpx"}),
        (["-m", "coevolve.cli", "status"], "django", {"rest_framework", "httpx", "multiprocessing.resource_tracker"}),
        (["-c", "import coevolve.sdk"], "msgspec", {"django", "httpx"}),
    ],
    ids=["help", "status", "sdk"],
)
def test_entry_point_skips_unused_imports(home, arguments, expected_module, unused_modules):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, env=home.environment, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert expected_module in imported_modules
    assert imported_modules & unused_modules == set()
