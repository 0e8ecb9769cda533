import contextlib
import os

import pytest

pytest.register_assert_rewrite("tests.hosts.tokenspeed.pairs", "tests.hosts.tokenspeed.reference")


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """Starts whole TokenSpeed servers."""
    if "TEST_TOKENSPEED_PATH" not in os.environ:
        pytest.skip("this needs TokenSpeed: run tools/run tokenspeed")
    from tools.tokenspeed.servers import Launcher

    with contextlib.closing(
        Launcher(os.environ["TEST_TOKENSPEED_PATH"], tmp_path_factory.mktemp("servers"))
    ) as started:
        yield started
