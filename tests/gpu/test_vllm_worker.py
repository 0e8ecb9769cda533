"""The vLLM connector's workers on caches that are allocated as vLLM does it, between graph replays."""

import pytest
import torch

from tests.cluster import until
from tests.hosts.vllm.engine import BLOCKS, Engine, Model

PROMPT = range(100, 119)
HALF_A_SECOND = 1_000_000_000


def settle(*engines):
    until(lambda: not any(engine.sending or engine.loading for engine in engines), *engines)


def compute_by_graph(worker, blocks):
    """The pass is still queued when this returns, so a connector that does not wait sends zeros."""
    cells = list(worker.cells(PROMPT, blocks))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(HALF_A_SECOND)
        for _, cell, values in cells:
            cell.copy_(values)
    graph.replay()
    worker.kept = graph, cells


def begin_capture(worker):
    worker.count, worker.graph = torch.zeros(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
    worker.capture = torch.cuda.graph(worker.graph)
    worker.capture.__enter__()
    worker.count += 1


def end_capture(worker):
    worker.capture.__exit__(None, None, None)
    worker.graph.replay()
    return worker.count.item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("order", "senders", "is_virtual", "transport", "path"),
    [
        ("LBNHC", 2, False, "auto", "cuda_ipc"),
        ("BLHNC", 1, True, "auto", "cuda_ipc"),
        pytest.param("LBHNC", 1, False, "mooncake", "staged", marks=pytest.mark.mooncake),
    ],
)
def test_a_prompt_moves_while_graphs_run_and_are_captured(
    cluster, order, senders, is_virtual, transport, path
):
    model = Model(order=order, device="cuda")
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{is_virtual}"}
    prefill = Engine(cluster, "kv_producer", model, senders, environment=environment, transport=transport)
    decode = Engine(cluster, "kv_consumer", Model(device="cuda"), transport=transport)
    source = prefill.add("r", PROMPT, {"do_remote_decode": True})
    prefill.schedule(source)
    prefill.poll({"r": len(PROMPT)})
    decode.on_workers(begin_capture)
    prefill.on_workers(lambda worker: compute_by_graph(worker, source.blocks))
    source.num_computed_tokens = len(PROMPT)
    request = decode.add("r", PROMPT, prefill.finish(source, "length"))
    decode.schedule(request)
    settle(prefill, decode)
    assert decode.on_workers(end_capture) == [2]
    assert decode.outcomes == {"r": "loaded"} and not decode.wrong_positions(request)
    [choices] = decode.on_workers(lambda worker: worker.connector._worker.loading.receiver.transports())
    assert {choice.path for choice in choices.values()} == {path}


@pytest.mark.gpu
def test_neither_side_waits_for_a_pass_of_other_requests(cluster):
    def begin_long_pass(worker):
        torch.cuda._sleep(20 * HALF_A_SECOND)
        worker.pass_end = torch.cuda.current_stream().record_event()

    prefill, decode = (Engine(cluster, role, Model(device="cuda")) for role in ("kv_producer", "kv_consumer"))
    for name in "warm", "r":  # Mapping a peer's cache waits for the GPU.
        source = prefill.add(name, PROMPT, {"do_remote_decode": True})
        prefill.schedule(source)
        prefill.poll({name: len(PROMPT)})
        prefill.on_workers(lambda worker, blocks=source.blocks: worker.compute(PROMPT, blocks))
        for engine in (prefill, decode) if name == "r" else ():
            engine.poll({"other": 1})
            engine.on_workers(begin_long_pass)
        source.num_computed_tokens = len(PROMPT)
        decode.schedule(request := decode.add(name, PROMPT, prefill.finish(source, "length")))
        settle(prefill, decode)
    assert not any(each.on_workers(lambda worker: worker.pass_end.query())[0] for each in (prefill, decode))
    assert decode.outcomes["r"] == "loaded" and not decode.wrong_positions(request)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kernel_block_size", [16, 4])
def test_the_tail_of_the_last_block_is_zeroed_where_vllm_needs_that(cluster, device, kernel_block_size):
    model = Model(block_size=16, kernel_block_size=kernel_block_size, needs_zeroing=True, device=device)
    prefill, decode = (Engine(cluster, role, model) for role in ("kv_producer", "kv_consumer"))
    decode.on_workers(lambda worker: [each.fill_(torch.nan).numel() for each in worker.tensors.values()])
    decode.schedule(request := decode.add("r", PROMPT, prefill.prefill("r", PROMPT)))
    settle(prefill, decode)
    assert decode.outcomes == {"r": "loaded"} and not decode.wrong_positions(request)
    for tensor in decode.on_workers(lambda worker: [each.cpu() for each in worker.tensors.values()])[0]:
        is_stale = tensor.isnan().reshape(BLOCKS, -1)
        assert not is_stale[request.blocks].any() and is_stale.all(1).sum() == BLOCKS - 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_blocks_are_filled_from_host_memory_whose_room_is_used_again(cluster, device):
    prefill = Engine(cluster, "kv_producer", Model(device=device))
    decode = Engine(cluster, "kv_consumer", Model(device=device), host_memory_bytes=5 * 4 * 64 * 2)
    for prompt in PROMPT, range(200, 219):
        request = decode.add("r", prompt, prefill.prefill("r", prompt))
        until(lambda: not prefill.sending, decode, prefill)
        decode.schedule(request)
        settle(decode)
        assert decode.outcomes == {"r": "loaded"} and not decode.wrong_positions(request)
        decode.finish(request, "stop")
