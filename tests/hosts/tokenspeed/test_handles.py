"""Real transfers through the classes that `get_kv_class` returns."""

import numpy as np
import pytest
import torch

import pdfsm
from pdfsm.hosts import tokenspeed as ts
from tests.cluster import until
from tests.hosts.tokenspeed.pools import AttentionPool, MambaPool, MLATokenToKVPool, manager_args

Kind, Poll = ts.KVClassType, ts.TransferPoll
TOKENS = list(range(16))
LOCAL = pdfsm.Config(transport="local")


def test_which_backend_has_which_class():
    def present(backend):
        return {kind.name for kind in Kind if ts.get_kv_class(backend, kind) is not None}

    shared = {"SENDER", "RECEIVER", "BOOTSTRAP_SERVER"}
    assert present(ts.TransferBackend.MOONCAKE) == shared | {"MANAGER_PREFILL", "MANAGER_DECODE"}
    assert present(ts.TransferBackend.MOONCAKE_ASYNC) == shared | {"MANAGER"}
    with pytest.raises(ValueError, match="nixl"):
        ts.get_kv_class("nixl", Kind.SENDER)


@pytest.fixture
def port():
    server = ts.get_kv_class("mooncake", Kind.BOOTSTRAP_SERVER)(0)
    yield server.port
    server.close()


def start(
    side,
    mode,
    port,
    backend="mooncake",
    pool=AttentionPool,
    known=(),
    spread=False,
    state=False,
    slots=0,
    **options,
):
    def run(host):
        place = {"rank": host.rank, "ranks": host.ranks}
        host.pool, host.mamba = pool(**place), MambaPool(**place) if state else None
        kv_args = ts.get_kv_args(host.rank, 0, None, host.pool, None, host.mamba, **dict(known))
        args = manager_args(port, **place, enable_mla_l1_5_cache=spread)
        options["metadata"] = ts.MetadataBuffers(slots, 2) if slots else None
        if backend == "mooncake":
            host.manager = ts.get_kv_class(backend, Kind(f"manager_{mode}"))(args, kv_args, **options)
        else:
            host.manager = ts.get_kv_class(backend, Kind.MANAGER)(
                args, kv_args, ts.DisaggregationMode(mode), **options
            )
        kind = ts.get_kv_class(backend, Kind.SENDER if mode == "prefill" else Kind.RECEIVER)
        host.handle = kind(host.manager, f"127.0.0.1:{port}", 7)

    side.run(run)
    return side


def status(side):
    return side.run(lambda host: ts.poll_and_all_reduce([host.handle], host.group))[0][0]


def reach(wanted, *sides):
    until(lambda: [status(side) for side in sides] == [wanted] * len(sides))


def whole_transfer(sender, receiver, source=(9, 2, 5, 1), destination=(3, 8, 7, 4)):
    receiver.run(lambda host: host.handle.prefill(np.array(destination)))
    sender.run(lambda host: host.pool.compute(TOKENS, source, 0, 4 * len(source)))
    sender.run(lambda host: host.handle.send(np.array(source), 0, True))


@pytest.mark.mooncake
@pytest.mark.parametrize(("backend", "ranks"), [("mooncake", 1), ("mooncake_async", 2)])
def test_chunks_after_a_prefix_with_state_and_token(cluster, port, backend, ranks):
    sender = start(cluster.side(ranks), "prefill", port, backend, state=True)
    assert status(sender) == Poll.Bootstrapping
    receiver = start(cluster.side(ranks), "decode", port, backend, state=True)
    reach(Poll.Bootstrapped, receiver)
    receiver.run(lambda host: host.pool.compute(TOKENS, [3], 0, 4))
    receiver.run(lambda host: host.handle.prefill(np.array([8, 7, 4]), 1, 4, None, np.array([6, 0])))
    reach(Poll.Bootstrapped, sender)

    def send(host):
        host.pool.compute(TOKENS, [9, 2, 5, 1], 0, 16)
        host.mamba.compute(TOKENS, 2)
        host.handle.send(np.array([2]), 0, False)
        host.handle.send(torch.tensor([5, 1]), 0, True, None, 42, [42, 43], np.array([2]))

    sender.run(send)
    reach(Poll.Success, sender, receiver)
    assert not any(receiver.run(lambda host: host.pool.wrong_rows(TOKENS, [3, 8, 7, 4])))
    assert not any(
        receiver.run(lambda host: host.mamba.wrong_rows(TOKENS, 6) + host.mamba.wrong_rows(TOKENS, 0))
    )
    assert set(receiver.run(lambda host: host.handle.first_token)) == {
        pdfsm.FirstToken(42, spec_candidates=[42, 43])
    }
    assert set(
        sender.run(lambda host: (host.handle.clear(), host.handle.poll(), host.manager.close())[1])
    ) == {Poll.Success}


@pytest.mark.parametrize(
    ("sent", "wanted", "cause"),
    [
        ({"ranks": 2}, {}, "until get_kv_args is given total_heads"),
        ({}, {"known": {"dtype": torch.bfloat16}}, "torch.float16 on the sender and torch.bfloat16"),
        ({}, {"pool": lambda **place: AttentionPool(heads=2)}, "values=128.* and .*values=64"),
        ({}, {"pages": (3,)}, "16 tokens, and 4 are expected"),
    ],
    ids=["unknown heads", "dtype", "item length", "too few pages"],
)
def test_a_mismatch_fails_both_sides_and_writes_nothing(cluster, port, sent, wanted, cause):
    sender = start(cluster.side(sent.get("ranks", 1)), "prefill", port, config=LOCAL)
    options = {name: value for name, value in wanted.items() if name != "pages"}
    receiver = start(cluster.side(), "decode", port, config=LOCAL, **options)
    before = receiver.run(lambda host: torch.stack(host.pool.tensors))[0]
    whole_transfer(sender, receiver, destination=wanted.get("pages", (3, 8, 7, 4)))
    reach(Poll.Failed, sender, receiver)
    for side in (sender, receiver):
        with pytest.raises(
            ts.KVTransferError, match=f"bootstrap_room=7, remote_endpoint=127.0.0.1:{port}.*{cause}"
        ):
            side.run(lambda host: host.handle.failure_exception())
    assert torch.equal(before, receiver.run(lambda host: torch.stack(host.pool.tensors))[0])


def test_mla_needs_no_head_count_for_unequal_tp(cluster, port):
    sender = start(cluster.side(), "prefill", port, pool=MLATokenToKVPool, config=LOCAL)
    receiver = start(cluster.side(2), "decode", port, pool=MLATokenToKVPool, config=LOCAL)
    whole_transfer(sender, receiver)
    reach(Poll.Success, sender, receiver)
    assert receiver.run(lambda host: host.pool.wrong_rows(TOKENS, [3, 8, 7, 4])) == [0, 0]


def test_a_page_moves_when_both_sides_own_it(cluster, port):
    options = {"pool": MLATokenToKVPool, "config": LOCAL, "spread": True}
    sender, receiver = (
        start(cluster.side(2), "prefill", port, **options),
        start(cluster.side(), "decode", port, **options),
    )
    before = receiver.run(lambda host: host.pool.tensors[0])[0]
    wanted = ts.PageTransferMetadata(True, np.array([True, True, False, True]), np.array([20, 21, 22]))
    receiver.run(lambda host: host.handle.prefill(np.arange(4), mla_l1_5_args=wanted))

    def send(host):
        for chunk in (0, 1):
            page = 2 * chunk + host.rank
            host.pool.compute(TOKENS, [10 + chunk] * 4, 4 * page, 4 * page + 4)
            owned = ts.PageTransferMetadata(True, np.arange(2) == host.rank, np.array([10 + chunk]))
            host.handle.send(np.arange(2), 0, chunk == 1, owned)

    sender.run(send)
    reach(Poll.Success, sender, receiver)
    assert receiver.run(lambda host: host.pool.wrong_rows(TOKENS, [20, 21, 2, 22])) == [
        2 * 4
    ]  # The unowned page.
    assert torch.equal(before[:20], receiver.run(lambda host: host.pool.tensors[0])[0][:20])


def test_metadata_buffers_reach_decode(cluster, port):
    sender, receiver = cluster.side(), cluster.side()
    for side, mode in ((sender, "prefill"), (receiver, "decode")):
        start(side, mode, port, config=LOCAL, slots=4)
    token = pdfsm.FirstToken(42, logprob=-0.5, top_logprobs=[(42, -0.5), (1, -2.0)], cached_tokens=8)
    receiver.run(lambda host: host.handle.prefill([1], 3))
    sender.run(lambda host: host.manager.metadata.write([2], [token]))
    sender.run(lambda host: host.handle.send([5], 2, True, bootstrap_token=42))
    reach(Poll.Success, sender, receiver)
    rows = receiver.run(lambda host: [row.tolist()[:2] for row in host.manager.metadata.get_buf(3)])[0]
    assert rows == [[42, 0], [-0.5, 0], [42, 0], [-0.5, -2.0], [42, 1], [8]]


def test_clearing_a_live_handle_tells_the_other_side(cluster, port):
    sender, receiver = (start(cluster.side(), mode, port, config=LOCAL) for mode in ("prefill", "decode"))
    sender.run(lambda host: host.handle.clear())
    reach(Poll.Failed, sender, receiver)
    with pytest.raises(ts.KVTransferError, match="its handle was cleared"):
        receiver.run(lambda host: host.handle.failure_exception())


def test_bare_addresses_move_whole_pages(cluster, port):
    options = {"known": {"page_size": None, "dtype": None}, "config": LOCAL}
    sender, receiver = (start(cluster.side(), mode, port, **options) for mode in ("prefill", "decode"))
    whole_transfer(sender, receiver)
    reach(Poll.Success, sender, receiver)
    assert receiver.run(lambda host: host.pool.wrong_rows(TOKENS, [3, 8, 7, 4])) == [0]
