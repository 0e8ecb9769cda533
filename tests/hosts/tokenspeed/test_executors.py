"""The executors on hand-made ops, which reach cases that no scheduler produces. These also run on CUDA."""

import collections
import sys
import types

import pytest
import torch

import pdfsm
from pdfsm.hosts import tokenspeed as ts
from pdfsm.hosts.tokenspeed import _executors
from tests.cluster import until
from tests.hosts.tokenspeed.pools import PAGE, SEGMENTS, AttentionPool, MambaPool, manager_args

TOKENS = list(range(14))
SOURCE, DESTINATION = [9, 2, 5, 1], [3, 8, 7, 4, 6]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def scheduler_stand_in():
    def event(name):
        return lambda *fields: (name, *fields)

    names = ("Bootstrapped", "Succeeded", "Failed", "RemotePrefillDone")
    return types.SimpleNamespace(PD=types.SimpleNamespace(**{f"{name}Event": event(name) for name in names}))


def op(pages, extends=1, ids=("r",), **fields):
    rows = {
        "request_pool_indices": 3,
        "prefill_lengths": len(TOKENS),
        "occupied_pages": pages,
        "input_lengths": len(TOKENS),
    }
    made = {name: [value] * len(ids) for name, value in rows.items()} | {"extend_prefix_lens": [0] * extends}
    return types.SimpleNamespace(request_ids=list(ids), num_extends=lambda: extends, **(made | fields))


@pytest.fixture
def start(cluster):
    with ts.get_kv_class("mooncake", ts.KVClassType.BOOTSTRAP_SERVER)(0) as server:
        port = server.port

        def launch(host, mode, device, layer_ids, state):
            sys.modules["tokenspeed_scheduler"] = scheduler_stand_in()
            place = {"rank": host.rank, "ranks": host.ranks}
            host.pool = AttentionPool(layer_ids, device=device, **place)
            host.mamba = MambaPool(device=device, **place) if state else None
            known = {"total_heads": 4, "state_segments": [SEGMENTS] * 2 * state}
            # The host passes its global rank as gpu_id, so no GPU of that number need exist.
            kv_args = ts.get_kv_args(host.rank, 99, None, host.pool, None, host.mamba, **known)
            config = pdfsm.Config(transport="local")
            host.executor = ts.create_kv_transfer(
                mode, "mooncake", manager_args(port, **place), kv_args, host.group, PAGE, config=config
            )
            host.executor.register("r", ts.BootstrapInfo("127.0.0.1", port, 1))
            host.info = lambda room: ts.BootstrapInfo("127.0.0.1", port, room)

        def both(device="cpu", layer_ids=(0, 1), state=False, decode_ranks=1):
            sides = {"prefill": cluster.side(), "decode": cluster.side(decode_ranks)}
            for mode, side in sides.items():
                side.run(lambda host, mode=mode: launch(host, mode, device, layer_ids, state))
            return sides.values()

        yield both


def finals(*sides, count=1):
    seen = [[] for _ in sides]

    def poll():
        for events, side in zip(seen, sides, strict=True):
            events += [
                each
                for each in side.run(lambda host: host.executor.generate_events())[0]
                if each[0] != "Bootstrapped"
            ]
        return all(len(events) >= count for events in seen)

    until(poll)
    return seen


@devices
def test_raw_addresses_with_unequal_tp_and_a_mixed_batch(start, device):
    prefill, decode = start(device, state=True, decode_ranks=2)

    def receive(host):
        host.executor.register("decoding", host.info(2))
        batch = op(
            DESTINATION,
            2,
            ("ended", "r", "decoding"),
            mamba_pool_indices=[1, 0, 2],
            mamba_checkpoint_dst_indices=[1, 5],
        )
        stream, calls = torch.cuda.Stream() if device == "cuda" else None, []
        states = types.SimpleNamespace(reset_states=lambda *tensors: calls.append((tensors, on_stream())))

        def on_stream():
            return stream is None or torch.cuda.current_stream() == stream

        host.executor.reset_valid_cache_length(op([], 0), states, stream, device)
        host.executor.reset_valid_cache_length(batch, states, stream, device)
        host.executor.execute(batch)
        ((tensors, was_on_stream),) = calls
        return [(each.tolist(), each.dtype, each.device.type) for each in tensors], was_on_stream

    expected = [([3, 3], torch.int64, device), ([14, 14], torch.int32, device)], True
    assert decode.run(receive) == [expected] * 2

    def send(host):
        host.pool.compute(TOKENS, SOURCE, 0, 14)
        host.mamba.compute(TOKENS, 4)
        host.mamba.compute(TOKENS[:12], 7)
        host.executor.store_prefill_token("r", 3, 42, [42, 43])
        host.executor.execute(op(SOURCE, 0, mamba_pool_indices=[4], mamba_checkpoint_dst_indices=[7]))

    prefill.run(send)
    assert finals(prefill, decode) == [[("Succeeded", "r")], [("RemotePrefillDone", "r", 42)]]
    assert decode.run(lambda host: host.pool.wrong_rows(TOKENS, DESTINATION)) == [0, 0]
    assert decode.run(
        lambda host: host.mamba.wrong_rows(TOKENS, 0) + host.mamba.wrong_rows(TOKENS[:12], 5)
    ) == [0, 0]
    assert decode.run(lambda host: [host.executor.pop_remote_spec_candidate_ids("r") for _ in "12"])[1] == [
        (3, [42, 43]),
        None,
    ]
    assert decode.run(lambda host: host.executor.close())[0] == [("Failed", "decoding")]


@devices
@pytest.mark.parametrize("interval", [1, 3])
def test_a_layer_goes_once_its_own_step_is_recorded(start, device, interval):
    prefill, decode = start(device, layer_ids=(1, 4, 5))
    decode.run(lambda host: host.executor.execute(op(DESTINATION)))

    def begin(host):
        host.counter = ts.StepCounter(device, 0)
        host.executor.register_layerwise_step_counter(host.counter, interval)
        host.executor.prepare_prefill(op(SOURCE))
        return host.counter.current_step()

    assert prefill.run(begin) == [(6, 0)]
    for layer in range(6):
        prefill.run(
            lambda host, layer=layer: (
                host.pool.compute(TOKENS, SOURCE, 0, 14, layer),
                host.counter.record_cache(),
            )
        )
        if layer == interval + (interval == 1) - 1:
            until(lambda: decode.run(lambda host: host.pool.wrong_rows(TOKENS, DESTINATION, 1)) == [0])
        if layer < 5:
            assert decode.run(lambda host: host.executor.endpoint.stats().bytes_moved)[0] <= 14 * 128 * (
                1 + (layer == 4 and interval == 1)
            )
    until(lambda: decode.run(lambda host: host.pool.wrong_rows(TOKENS, DESTINATION)) == [0])
    assert prefill.run(lambda host: host.executor.generate_events()) == [[("Bootstrapped", "r")]]
    prefill.run(lambda host: host.executor.store_prefill_token("r", 3, 42))
    assert finals(prefill, decode) == [[("Succeeded", "r")], [("RemotePrefillDone", "r", 42)]]


@pytest.mark.parametrize(
    ("fields", "written"),
    [
        ({"mamba_pool_indices": [2], "mamba_checkpoint_dst_indices": [2]}, [2]),
        ({"mamba_pool_indices": [0], "mamba_checkpoint_dst_indices": [-1]}, [0]),
        ({"mamba_pool_indices": [2]}, [2]),
        ({"mamba_pool_indices": [-1], "mamba_checkpoint_dst_indices": [5]}, []),
        ({"mamba_pool_indices": []}, []),
    ],
)
def test_which_state_slots_are_filled(start, fields, written):
    prefill, decode = start(state=True)
    decode.run(lambda host: host.executor.execute(op(DESTINATION, **fields)))
    prefill.run(
        lambda host: (
            host.mamba.compute(TOKENS, 4),
            host.executor.execute(op(SOURCE, 0, mamba_pool_indices=[4])),
        )
    )
    assert finals(decode) == [[("RemotePrefillDone", "r", -1)]]
    assert decode.run(
        lambda host: [slot for slot in range(48) if not host.mamba.wrong_rows(TOKENS, slot)]
    ) == [written]


def test_uncollected_candidates_are_bounded(start):
    prefill, decode = start()
    decode.run(lambda host: setattr(_executors, "MAX_UNCOLLECTED", 2))
    names = [f"r{room}" for room in range(2, 8)]
    for room, name in enumerate(names, 2):

        def serve(host, name=name, room=room):
            host.executor.register(name, host.info(room))
            if is_prefill := isinstance(host.executor, ts.DisaggPrefillExecutor):
                host.executor.store_prefill_token(name, 3, 42, [room])
            host.executor.execute(op(SOURCE, int(not is_prefill), [name]))

        prefill.run(serve), decode.run(serve)
        finals(prefill, decode)
    kept = decode.run(lambda host: [host.executor.pop_remote_spec_candidate_ids(name) for name in names])[0]
    assert kept == [None, None, None, (3, [5]), (3, [6]), (3, [7])]


def test_mistakes(start, monkeypatch):
    for side in start():
        with pytest.raises(TypeError, match="forward ops, not OrderedDict"):
            side.run(lambda host: host.executor.execute(collections.OrderedDict()))
        with pytest.raises(ValueError, match="'r' is live"):
            side.run(lambda host: host.executor.register("r", host.info(5)))
    monkeypatch.setitem(sys.modules, "tokenspeed_scheduler", scheduler_stand_in())
    pool = AttentionPool()
    kv_args = ts.get_kv_args(0, 0, None, pool, None, total_heads=2)
    with pytest.raises(NotImplementedError, match="encode"):
        ts.create_kv_transfer("encode", "mooncake", manager_args(1), kv_args, None, PAGE)
    with pytest.raises(ValueError, match="nixl"):
        ts.DisaggDecodeExecutor("nixl", manager_args(1), kv_args, None, PAGE)
    with pytest.raises(ValueError, match="needs the ranks' gloo_group"):
        ts.DisaggDecodeExecutor("mooncake", manager_args(1, ranks=2), kv_args, None, PAGE)
    with pytest.raises(ValueError, match=r"256 bytes in units of 16, which is not the shape \(4, 2\)"):
        ts.DisaggDecodeExecutor("mooncake", manager_args(1), kv_args, None, PAGE)


def test_cache_groups_that_are_not_described_are_refused(start):
    def execute(host):
        batch = op(None, block_tables={"full": [DESTINATION], "window": [DESTINATION]})
        del batch.occupied_pages
        host.executor.execute(batch)

    _, decode = start()
    with pytest.raises(ValueError, match=r"groups \['full', 'window'\], and KVArgs describes \['kv'\]"):
        decode.run(execute)
