import sys

import torch

from pdfsm.kernels import ready_event
from tests.kernels.devices import busy_stream, gpu


def test_the_host_has_nothing_to_wait_for():
    assert ready_event.record(torch.device("cpu")) is None


@gpu
def test_an_event_follows_the_current_stream():
    device = torch.device("cuda")
    torch.cuda.synchronize()
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert ready_event.record(device) is None
            with busy_stream():
                event = ready_event.record(device)
                assert event.layers_done() == 0
            stream.synchronize()
        assert event.layers_done() == sys.maxsize
