"""Which layers of a forward pass leave together, and what watching the pass costs its host."""

from types import SimpleNamespace

import pytest
import torch

import pdfsm
from pdfsm.engine import passes
from pdfsm.engine.passes import ForwardPass
from tests.cluster import shuffled_pair, succeed, until
from tests.kernels.devices import gpu, on_every_device
from tests.pools import attention

LAYERS = 32
EVERY_INTERVAL = list(range(4, 33, 4))


def sender_on(device, path="tcp_staged"):
    """Of Llama-3-8B, which has 128 KiB a token."""
    layers = [torch.zeros(2, 16, 16, 128, dtype=torch.bfloat16, device=device) for _ in range(LAYERS)]
    sender = pdfsm.KVSender(pdfsm.KVCache.from_layers(layers), pdfsm.Config(port=0, layer_interval=4))
    sender.transports = lambda: {"decode": SimpleNamespace(path=path)}
    return sender


def releases(sender, num_tokens, compute=lambda: None):
    """After how many layers something was recorded."""
    forward, seen = ForwardPass(sender, LAYERS, num_tokens), {0}
    for layer in range(1, LAYERS + 1):
        compute()
        forward.reach(layer)
        seen.add(sender.step_counter._recorded_by_host - forward.step.first)
    forward.end()
    seen.add(sender.step_counter._recorded_by_host - forward.step.first)
    until(lambda: forward.step.layers_done() >= LAYERS)
    return sorted(seen)[1:]


@pytest.mark.parametrize(
    ("num_tokens", "path", "is_behind", "expected"),
    [
        (128, "tcp_staged", False, [32]),
        (512, "tcp_staged", False, [24, 32]),
        (2048, "tcp_staged", False, [16, 24, 32]),
        (4096, "tcp_staged", False, [8, 16, 24, 28, 32]),
        (32768, "tcp_staged", False, EVERY_INTERVAL),
        (2048, "cuda_ipc", False, [32]),
        (128, "cuda_ipc", True, EVERY_INTERVAL),
    ],
)
def test_layers_are_held_back_only_while_the_gpu_waits(monkeypatch, num_tokens, path, is_behind, expected):
    event = SimpleNamespace(layers_done=lambda: not is_behind)
    monkeypatch.setattr(passes.ready_event, "record", lambda _: event)
    with sender_on("cpu", path) as sender:
        sender.step_counter.device = torch.device("cuda", 0)
        assert releases(sender, num_tokens) == releases(sender, num_tokens) == expected


def test_on_a_cpu_every_interval_leaves():
    with sender_on("cpu") as sender:
        assert releases(sender, 1) == EVERY_INTERVAL


@gpu
def test_a_real_gpu_is_seen_to_wait_or_to_be_behind():
    with sender_on("cuda") as sender:
        torch.cuda._sleep(0)
        assert releases(sender, 2048, torch.cuda.synchronize) == [16, 24, 32]
        torch.cuda._sleep(10**9)
        assert releases(sender, 2048) == EVERY_INTERVAL


@on_every_device
def test_nobody_looks_at_a_pass_until_its_host_records_an_interval(cluster, device):
    """Neither side polls meanwhile, and no ping is due, so only the record can set the layers moving."""

    def is_resting(host):
        with host.endpoint._progress.lock:
            executor = host.endpoint._progress.executor
            return bool(executor.watches) and executor.poll_interval_s() is None

    def record(host):
        host.wakes = []
        counter, wake = host.endpoint.step_counter, host.endpoint._progress.executor.wake
        counter._alarms = {
            lambda: host.wakes.append(counter._recorded_by_host) or wake(): counter._alarms[wake]
        }
        for _ in range(2):
            counter.record_cache()
        return host.wakes

    shape, (source, destination) = attention(6, device=device), shuffled_pair(1)
    sender, receiver = cluster.sender(shape, layer_interval=2), cluster.receiver(shape)
    sender.fill(source, 30, 1)
    receiver.expect(destination, 30, 1)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", destination, 30)
    sender.run(lambda host: host.endpoint.send("r", source, 30, ready=host.endpoint.begin_forward()))
    for layers in 2, 4, 6:
        until(lambda: sender.run(is_resting)[0])
        [before] = receiver.wrong_bytes()
        assert sender.run(record) == [[layers]]
        until(lambda before=before: receiver.wrong_bytes() != [before])
    succeed("r", sender, receiver)


def test_a_pass_that_records_less_often_than_the_cache_has_layers_wakes_at_its_end():
    with sender_on("cpu") as sender:
        step, wakes = sender.begin_forward(2), []
        assert step.poll_interval_s(LAYERS, lambda: wakes.append(step.layers_done() >= LAYERS)) is None
        for _ in range(2):
            sender.step_counter.record_cache()
        assert wakes == [True]
