import importlib.util

import pytest

from tests.conftest import skip_or_fail


@pytest.fixture(autouse=True)
def nixl():
    # Only the ranks load it, since UCX takes over signals and mmap in its process.
    if not any(importlib.util.find_spec(f"nixl_cu{major}") for major in (12, 13)):
        skip_or_fail("nixl", "NIXL is not installed")
