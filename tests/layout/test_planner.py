"""The planner beside a naive reference, over every dimension at once."""

import dataclasses
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pdfsm
from pdfsm.kernels import host_copy
from pdfsm.kv.tables import SourceTables, destination_tables, masked_groups
from pdfsm.layout import pairing, planner, slices
from pdfsm.layout.plan import descriptors
from pdfsm.layout.ring import Ring
from pdfsm.protocol.receive.recv_range import NOTHING_READY, RecvRange
from pdfsm.wire.messages import ChunkReady
from tests.pools import Buf, Pool, Shape, attention

PAGES, LAYERS = 48, 3
DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64]
RANKS = [1, 2, 3, 4, 6]


@st.composite
def deployments(draw):
    """Two shapes of one model: target, draft, scales, MLA, a window, opaque pages and recurrent state."""
    ranks = draw(st.sampled_from(RANKS)), draw(st.sampled_from(RANKS))
    fitting = st.sampled_from(
        [n for n in (1, 2, 3, 4, 6, 12) if all(n % r == 0 or r % n == 0 for r in ranks)]
    )
    heads, dtype = draw(fitting), draw(st.sampled_from(DTYPES))
    optional = [
        Buf("scale", heads, dtype=torch.float32, axes="page token head"),
        Buf("latent", dim=5, dtype=dtype, layer=1, axes="page token dim"),
        Buf("draft", draw(fitting), 3, layer=7, group="draft"),
        Buf("windowed", heads, 2, layer=1, group="window"),
        Buf("packed", heads, 2, group="opaque", opaque=True),
        Buf("ssm", draw(fitting), 3, layer=1, group="state", axes="slot channel dim"),
        Buf("conv", dim=2, group="state", axes="slot channel dim", segments=(12, draw(fitting), 24)),
    ]
    target = [Buf(f"l{n}.{kind}", heads, 2, dtype, layer=n) for n in range(2) for kind in "kv"]
    extras = [buf for buf in optional if draw(st.booleans())]
    window, opaque_size, sizes = (
        draw(st.integers(1, 20)),
        draw(st.integers(1, 5)),
        st.sampled_from([1, 2, 4, 6, 8]),
    )
    shapes = []
    for is_sender, count in zip((True, False), ranks, strict=True):
        fused = " ".join(
            draw(st.permutations(["page", "token", "head", "dim", *["kv"] * draw(st.booleans())]))
        )
        buffers = [dataclasses.replace(buf, axes=fused) for buf in target]
        buffers += [
            dataclasses.replace(buf, axes=" ".join(draw(st.permutations(buf.axes.split())))) for buf in extras
        ]
        # A sender's tokens can be dealt out only among ranks that hold the same heads.
        dealt = [n for n in RANKS if count % (n * (heads if is_sender else 1)) == 0] or [1]
        groups = {
            "kv": pdfsm.BufferGroup(dcp_size=draw(st.sampled_from(dealt))),
            "draft": pdfsm.BufferGroup(partial=draw(st.booleans())),
            "window": pdfsm.BufferGroup(window=window),
            "opaque": pdfsm.BufferGroup(),
            "state": pdfsm.BufferGroup(slots=True),
        }
        page_size = {"kv": draw(sizes), "draft": draw(sizes), "window": draw(sizes), "opaque": opaque_size}
        used = {name: group for name, group in groups.items() if any(buf.group == name for buf in buffers)}
        shapes.append(Shape(tuple(draw(st.permutations(buffers))), page_size, PAGES, used))
    return shapes, ranks


def tables_of(shape, rng, slots, owned):
    tables = {
        name: rng.permutation(PAGES)[: slots if group.slots else None] for name, group in shape.groups.items()
    }
    if "draft" in tables and shape.groups["draft"].partial:
        tables["draft"] = pdfsm.OwnedPages(owned, tables["draft"][: owned.sum()])
    return tables


def sender_masks(shape, ranks, rng):
    """Each page of each head has at least one owner, and some have several."""
    heads = next((buf.heads for buf in shape.buffers if buf.group == "draft"), ranks)
    replicas = max(1, ranks // heads)
    chosen = rng.integers(0, replicas, PAGES)
    return [(chosen == rank % replicas) | (rng.random(PAGES) < 0.3) for rank in range(ranks)]


def chunks(rng, num_tokens, layers):
    """Chunks and layer groups, of which the receiver sees only some, as when it comes late."""
    stops = [*sorted(rng.integers(0, num_tokens + 1, rng.integers(0, 3)).tolist()), num_tokens]
    every = [
        ChunkReady(0, start, stop, passed, index == len(stops) - 1, False)
        for index, (start, stop) in enumerate(zip([0, *stops], stops, strict=False))
        for passed in range(layers + 1)
    ]
    return [
        *(chunk for chunk in every if rng.random() < 0.5),
        ChunkReady(0, every[-1].start, num_tokens, layers, True, True),
    ]


def byte_addresses(plan):
    return [(rect.addresses(rect.dst)[:, None] + np.arange(rect.run_bytes)).ravel() for rect in plan]


def expected_addresses(pool, tables, num_tokens, prefix_tokens, sent_slots):
    found = [np.empty(0, np.int64)]
    for buf in pool.shape.buffers:
        view = pool.bytes[buf.name]
        addresses = view.data_ptr() + np.tensordot(view.stride(), np.indices(view.shape), 1)
        places = pool._store(buf, tables, num_tokens, 1, prefix_tokens, False, sent_slots)
        found += [addresses[page, token].ravel() for page, token in places]
    return np.sort(np.concatenate(found))


def move(mappings, taken, source, destination, staged):
    if not staged:
        plan = planner.plan(mappings, taken, source, destination)
        for src, dst, length in zip(*descriptors(plan), strict=True):
            host_copy.host_bytes(int(dst), length)[:] = host_copy.host_bytes(int(src), length)
        return plan
    ring = np.zeros(slices.size_bytes(mappings, taken), np.uint8)
    gather = planner.plan(mappings, taken, source, ring.ctypes.data)
    assert np.array_equal(
        np.sort(np.concatenate(byte_addresses(gather))) - ring.ctypes.data, np.arange(len(ring))
    )
    plan = planner.plan(mappings, taken, ring.ctypes.data, destination)
    host_copy.copy([*gather, *plan])
    return plan


@settings(max_examples=150)
@given(deployments(), st.integers(0, 40), st.integers(0, 40), st.integers(0, 2**32), st.booleans())
def test_every_value_is_written_once_and_nothing_else(deployment, num_tokens, prefix_tokens, seed, staged):
    (sent, wanted), (senders, receivers) = deployment
    rng = np.random.default_rng(seed)
    if "opaque" in wanted.groups:
        prefix_tokens -= prefix_tokens % wanted.page_size["opaque"]
    prefix_tokens, sent_slots = min(prefix_tokens, num_tokens), int(rng.integers(1, 3))
    sources = []
    for rank, mask in enumerate(sender_masks(sent, senders, rng)):
        pool, tables = Pool(sent, rank, senders), tables_of(sent, rng, sent_slots, mask)
        pool.fill(tables, num_tokens, 1)
        layout, bases, _ = pool.cache._describe(rank, senders)
        sources.append(
            (layout, planner.Memory(bases, SourceTables(layout).extend(tables, num_tokens, True), pool))
        )
    fanouts = []
    for rank in range(receivers):
        pool, tables = (
            Pool(wanted, rank, receivers),
            tables_of(wanted, rng, rng.integers(0, 3), rng.random(PAGES) < 0.6),
        )
        layout, bases, _ = pool.cache._describe(rank, receivers)
        memory = planner.Memory(
            bases, destination_tables(layout, tables, num_tokens, (prefix_tokens,) * len(layout.groups))[0]
        )
        recv_range = RecvRange(memory, num_tokens, prefix_tokens, num_tokens, masked_groups(layout, tables))
        written = [np.empty(0, np.int64)]
        fanouts.append(pairing.partners(sources[0][0], senders, rank, receivers))
        for partner in fanouts[-1]:
            theirs, source = sources[partner]
            assert pairing.mismatch(theirs, layout) is None
            mappings = pairing.mappings(
                pairing.Ranked(theirs, partner, senders), pairing.Ranked(layout, rank, receivers)
            )
            recv_range.watch_coverage(mappings)
            before, todo = NOTHING_READY, deque()
            for chunk in chunks(rng, num_tokens, theirs.num_layers):
                assert recv_range.objection(mappings, list(map(len, source.tables)), before, chunk) is None
                recv_range.add_slices(todo, partner, mappings, source.tables, before, chunk)
                before = chunk
            while todo:
                taken, _ = slices.take(mappings, todo, int(rng.choice([100, 1000, 100000])))
                written += byte_addresses(move(mappings, taken, source, memory, staged))
        assert recv_range.gap() is None
        expected = expected_addresses(pool, tables, num_tokens, prefix_tokens, sent_slots)
        assert np.array_equal(np.sort(np.concatenate(written)), expected)
        assert pool.wrong_bytes() == 0
    for sender in range(senders):
        claims = [fanout[sender] for fanout in fanouts if sender in fanout]
        assert claims and set(claims) == {len(claims)}


@pytest.mark.parametrize("ranks", [(1, 1), (2, 1), (1, 2)])
def test_large_buffers_take_the_fast_gather(ranks):
    shape = attention(layers=1, page_size=16, heads=8, dim=128)
    source, destination = Pool(shape, 0, ranks[0]), Pool(shape, 0, ranks[1])
    tables = np.random.default_rng(0).permutation(64), np.random.default_rng(1).permutation(64)
    described = [pool.cache._describe(0, pool.ranks) for pool in (source, destination)]
    mappings = pairing.mappings(
        *(pairing.Ranked(each[0], 0, count) for each, count in zip(described, ranks, strict=True))
    )
    memories = [planner.Memory(each[1], (table,)) for each, table in zip(described, tables, strict=True)]
    move(mappings, [slices.Slice(0, 0, 2, 0, 1024)], *memories, staged=True)
    heads = 8 // max(ranks)
    for name in source.bytes:
        assert torch.equal(
            source.bytes[name][tables[0], :, :heads], destination.bytes[name][tables[1], :, :heads]
        )


def test_replicas_share_the_sending():
    layout = Pool(attention(layers=4, axes="page token dim")).cache._describe(0, 1)[0]
    shares = [
        pairing.mappings(pairing.Ranked(layout, rank, 4), pairing.Ranked(layout, 0, 1)) for rank in range(4)
    ]
    assert [len(mappings[0].layers) for mappings in shares] == [2, 2, 2, 2]
    assert [pairing.partners(layout, 8, rank, 8) for rank in range(8)] == [{rank: 1} for rank in range(8)]


def test_a_ring_of_100_grants_60_then_70_and_refuses_101():
    ring = Ring(100)
    ring.give_back(ring.take(60))
    assert ring.take(70) == 0
    assert ring.take(70) is None
    with pytest.raises(ValueError, match="101 bytes do not fit a ring of 100"):
        ring.take(101)


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 300))))
def test_ring_stretches_never_overlap_and_all_come_back(steps):
    ring, held = Ring(1000, alignment_bytes=8), {}
    for taking, size in steps:
        if taking and (offset := ring.take(size)) is not None:
            assert offset + size <= 1000
            assert all(offset + size <= other or other + length <= offset for other, length in held.items())
            held[offset] = size
        elif held:
            offset = list(held)[size % len(held)]
            ring.give_back(offset)
            del held[offset]
    for offset in held:
        ring.give_back(offset)
    assert ring.used_bytes == 0 and ring.take(1000) == 0


@pytest.mark.parametrize("ends", ["caches", "gather", "scatter"])
@pytest.mark.parametrize("seed", range(8))
def test_many_requests_planned_together_move_what_each_would_alone(ends, seed):
    rng = np.random.default_rng(seed)
    shapes = attention(page_size=4), attention(page_size=int(rng.choice([2, 4, 8])))
    (theirs, their_bases, _), (ours, our_bases, _) = (Pool(each).cache._describe(0, 1) for each in shapes)
    mappings = pairing.mappings(pairing.Ranked(theirs, 0, 1), pairing.Ranked(ours, 0, 1))
    parts, address = [], 1 << 30
    for tokens in np.repeat([8, *rng.choice([3, 8, 13], 3)], 4).tolist():
        wanted = [slices.Slice.of(0, 0, len(mappings[0].layers), range(tokens))]
        src, dst = (planner.Memory(each, (rng.permutation(32)[:8],)) for each in (their_bases, our_bases))
        parts.append(
            (mappings, wanted, address if ends == "scatter" else src, address if ends == "gather" else dst)
        )
        address += slices.size_bytes(mappings, wanted) + 64 * (rng.random() < 0.2)

    def moves(plan):
        runs = [(each.addresses(each.src), each.addresses(each.dst), each.run_bytes) for each in plan]
        return sorted(
            (a + at, b + at)
            for src, dst, size in runs
            for a, b in zip(src.tolist(), dst.tolist(), strict=True)
            for at in range(0, size, 2)
        )

    together, alone = planner.plan_all(parts), [rect for part in parts for rect in planner.plan(*part)]
    assert moves(together) == moves(alone)
    assert len(together) < len(alone)
