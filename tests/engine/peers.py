"""A third engine for the adapters to meet: plain endpoints, which know only the canonical names."""

import time

import pdfsm
from pdfsm.engine.outcomes import is_final

MODEL_ID = "meant to pair"
CONFIG = pdfsm.Config(port=0, model_id=MODEL_ID, staging_bytes=1 << 20)


def ending(endpoint, *others):
    """Polls until one of the endpoint's requests ends. `others` are called meanwhile."""
    deadline = time.monotonic() + 30
    while not (events := [each for each in endpoint.poll() if is_final(each)]):
        assert time.monotonic() < deadline
        for step in others:
            step()
        time.sleep(0.001)
    return events[0]
