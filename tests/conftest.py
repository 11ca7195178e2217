"""Settings and fixtures for all tests."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real imagery that `RSNAS_DATA` names. Without it, the test is skipped."""
    folder = os.environ.get("RSNAS_DATA")
    if not folder:
        pytest.skip("RSNAS_DATA is not set")
    return Path(folder)
