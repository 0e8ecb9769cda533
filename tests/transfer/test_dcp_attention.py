"""KV goes to DCP ranks, each plans its share, and their merged attention equals full attention."""

import torch

import pdfsm
from pdfsm import dcp
from tests.cluster import endings

RANKS, PAGE, DIM, PAGES = 3, 4, 16, 32
LENGTHS = [37, 2, 24]


def test_merged_partial_attention_matches_full_attention(cluster, transport):
    generator = torch.Generator().manual_seed(0)
    kv = [torch.randn(2, length, DIM, generator=generator) for length in LENGTHS]
    queries = torch.randn(len(LENGTHS), DIM, generator=generator)
    sources = torch.randperm(PAGES, generator=generator)[:30].view(3, 10)
    destinations = torch.randperm(PAGES, generator=generator)[:12].view(3, 4)

    def start(host, kind, group):
        host.kv = torch.zeros(2, PAGES, PAGE, DIM)
        cache = pdfsm.KVCache.from_layers([host.kv], None, "kv page token dim", group=group)
        host.endpoint = kind(cache, pdfsm.Config(port=0, **transport), host.group)

    def prefill(host):
        start(host, pdfsm.KVSender, None)
        for room, length in enumerate(LENGTHS):
            positions = torch.arange(length)
            host.kv[:, sources[room][positions // PAGE], positions % PAGE] = kv[room]
            host.endpoint.register(f"r{room}", room)
            host.endpoint.send(f"r{room}", sources[room], length)
        return host.endpoint.port

    def attend(host):
        # As in SGLang, a slot numbers the tokens of all ranks: a page of it has PAGE * RANKS.
        wide, positions = PAGE * RANKS, [torch.arange(length) for length in LENGTHS]
        slots = torch.cat(
            [table[at // wide] * wide + at % wide for table, at in zip(destinations, positions, strict=True)]
        )
        lengths, indices = torch.tensor(LENGTHS, dtype=torch.int32), slots.int()
        bounds = torch.tensor([0, *LENGTHS]).cumsum(0).int()
        dcp.plan_dcp_decode_metadata(
            lengths, bounds, indices, False, {}, 3, dcp_rank=host.rank, dcp_size=RANKS
        )
        partial = []
        for room, query in enumerate(queries):
            keys, values = host.kv.flatten(1, 2)[:, indices[bounds[room] : bounds[room + 1]]]
            scores = keys @ query / DIM**0.5
            partial.append(torch.cat([scores.softmax(0) @ values, scores.logsumexp(0, keepdim=True)]))
        return torch.stack(partial)

    sender, receiver = cluster.side(), cluster.side(RANKS)
    [port] = sender.run(prefill)
    receiver.run(lambda host: start(host, pdfsm.KVReceiver, pdfsm.BufferGroup(dcp_size=RANKS)))
    for room, length in enumerate(LENGTHS):
        receiver.register(f"r{room}", pdfsm.BootstrapInfo("127.0.0.1", port, room))
        receiver.receive(f"r{room}", destinations[room], length)
        assert endings(f"r{room}", receiver) == [pdfsm.RemotePrefillDone(f"r{room}")]
    partials = torch.stack(receiver.run(attend))
    merged = (partials[..., -1:].softmax(0) * partials[..., :-1]).sum(0)
    for room, (keys, values) in enumerate(kv):
        full = torch.nn.functional.scaled_dot_product_attention(queries[room][None], keys, values)[0]
        torch.testing.assert_close(merged[room], full)
