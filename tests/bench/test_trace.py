import json
import random

import pytest

from pdfsm.bench import trace_file
from pdfsm.bench.actors.prefix_cache import PrefixCache
from pdfsm.bench.work import Arrival, BenchError


def row(timestamp=0, input_length=600, hash_ids=(7, 8), **more):
    fields = {"timestamp": timestamp, "input_length": input_length, "output_length": 5, "hash_ids": hash_ids}
    return json.dumps(fields | more)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    lines = [row(3000, hash_ids=[7, 9], extra="x"), "", "  ", row(1000), row(3500, hash_ids=[1, 8]), ""]
    (tmp_path / "t").write_bytes(newline.join(lines).encode(encoding))
    assert trace_file.read(tmp_path / "t") == [
        Arrival(0, 600, 5, [0, 1]),
        Arrival(2, 600, 5, [0, 2]),
        Arrival(2.5, 600, 5, [3, 4]),  # Id 8 is no shared prefix, since it follows another block.
    ]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("timestamp,input_length", "JSON"),
        ('{"timestamp": 0}', "input_length"),
        (row(-1), "timestamp"),
        (row(input_length=0), "input_length"),
        (row(input_length=10**12), "input_length"),
        (row(hash_ids=["a", "b"]), "hash_ids"),
        (row(input_length=1025), "need 3 hash_ids, not 2"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, bad, cause):
    (tmp_path / "t").write_text(f"{row()}\n\n{bad}\n{row()}\n")
    with pytest.raises(BenchError, match=f"line 3: .*{cause}"):
        trace_file.read(tmp_path / "t")


def test_an_empty_or_missing_file_is_named(tmp_path):
    with pytest.raises(BenchError, match="t cannot be read"):
        trace_file.read(tmp_path / "t")
    (tmp_path / "t").write_text("\n")
    with pytest.raises(BenchError, match="t has no requests"):
        trace_file.read(tmp_path / "t")


def test_the_pool_reuses_prefixes_fragments_and_loses_no_page():
    rng, cache, held, holds, leases = random.Random(0), PrefixCache(41, 256), [], {}, []
    for _ in range(500):
        family, tokens = rng.randrange(6), rng.randrange(1, 4000)
        arrival = Arrival(0, tokens, 0, [10 * family + block for block in range(8)])
        while (lease := cache.lease(arrival)) is None:
            cache.release(held.pop(rng.randrange(len(held))))
        reused, fresh = lease.pages[: 2 * lease.hits], lease.pages[2 * lease.hits :]
        assert [holds[page] for page in reused] == [(family, at) for at in range(len(reused))]
        assert fresh and not set(fresh) & {page for each in held for page in each.pages}
        holds |= {page: (family, at) for at, page in enumerate(lease.pages)}
        held.append(lease)
        leases.append(lease)
    assert any(each.hits for each in leases) and any(each.pages != sorted(each.pages) for each in leases)
    for lease in held:
        cache.release(lease)
    assert sorted(cache.lease(Arrival(0, 40 * 256, 0, list(range(100, 120)))).pages) == list(range(1, 41))
