"""Test files don't import each other. Shared steps belong in `harness/`, and fixtures in conftest.py."""

import re
from pathlib import Path

import pytest


@pytest.mark.guests("v2")
@pytest.mark.usefixtures("machine")  # It boots no guest.
def test_no_file_imports_a_test_file():
    files = sorted(Path(__file__).parent.rglob("*.py"))
    assert [file.name for file in files if re.search(r"(?m)^\s*(from|import) test_", file.read_text())] == []
