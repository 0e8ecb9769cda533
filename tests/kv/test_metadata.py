from types import SimpleNamespace

import pytest
import torch

from pdfsm._events import FirstToken
from pdfsm.kernels.slot_fill import fill_with_torch
from pdfsm.kv import metadata
from pdfsm.kv.metadata import MetadataBuffers, SlotAllocator
from tests.kernels.devices import CUDA, busy_stream, gpu, import_triton

FULL = FirstToken(7, logprob=-0.5, top_logprobs=[(7, -0.5), (0, -1.25), (9, float("-inf"))], cached_tokens=48)


@pytest.fixture(params=["triton", "torch"])
def fill(request):
    return request.param


@pytest.fixture(params=["cpu", CUDA])
def device(request, fill, monkeypatch):
    chosen = fill_with_torch
    if fill == "triton":
        import_triton(request.param)
        from pdfsm.kernels.slot_kernel import fill_with_triton as chosen
    meant = request.param == "cuda"
    monkeypatch.setattr(
        metadata, "_filler", lambda device: chosen if (device.type == "cuda") == meant else fill_with_torch
    )
    return request.param


def request(slot, token, **lists):
    names = [f"output_{kind}_logprobs_{part}" for kind in ("token", "top") for part in ("val", "idx")]
    fields = dict.fromkeys(names) | {f"output_{name}": value for name, value in lists.items()}
    return SimpleNamespace(
        metadata_buffer_index=slot, output_ids=[token, 1], return_logprob=bool(lists), **fields
    )


def logits(device):
    return SimpleNamespace(
        next_token_logprobs=torch.tensor([-1.0, -2.0, -3.0], device=device),
        next_token_top_logprobs_val=[[[-0.25, -4.0]], None, [[-3.0]]],
        next_token_top_logprobs_idx=[[[5, 6]], None, [[30]]],
    )


def test_slots_come_back_in_the_order_they_were_freed():
    slots = SlotAllocator(3)
    assert [slots.alloc() for _ in range(4)] == [0, 1, 2, None]
    slots.free(2)
    slots.free(0)
    assert slots.available_size() == 2
    assert [slots.alloc(), slots.alloc()] == [2, 0]


@pytest.mark.parametrize("slot", [1, 3, -1, None, 0.0])
def test_a_double_or_foreign_free_is_refused(slot):
    slots = SlotAllocator(3)
    slots.alloc()
    with pytest.raises(ValueError, match="slot"):
        slots.free(slot)
    assert slots.available_size() == 2


def test_the_six_tensors_have_the_promised_form(device):
    buffers = MetadataBuffers(5, 20, device)
    addresses, lengths, per_slot = buffers.get_buf_infos()
    assert per_slot == [64, 64, 64, 80, 80, 4]
    assert lengths == [5 * size for size in per_slot]
    rows = buffers.get_buf(3)
    assert [row.data_ptr() for row in rows] == [
        a + 3 * size for a, size in zip(addresses, per_slot, strict=True)
    ]
    assert [row.dtype.is_floating_point for row in rows] == [False, True, False, True, False, False]


def test_tokens_round_trip_and_a_reused_slot_keeps_nothing(device):
    buffers = MetadataBuffers(4, 3, device)
    tokens = [FULL, FirstToken(0), FirstToken(2**31 - 1, logprob=0.0, top_logprobs=[(0, 0.0)])]
    buffers.write([3, 0, 1], tokens)
    assert buffers.read([3, 0, 1]) == tokens
    assert [row[:3].tolist() for row in buffers.get_buf(3)] == [
        [7, 0, 0], [-0.5, 0, 0], [7, 0, 0], [-0.5, -1.25, float("-inf")], [7, 0, 9], [48]
    ]  # fmt: skip
    buffers.set_buf(request(3, 11))
    assert buffers.read([3, 1]) == [FirstToken(11), tokens[2]]
    assert [int(row.count_nonzero()) for row in buffers.get_buf(3)] == [1, 0, 0, 0, 0, 0]
    buffers.clear([1])
    assert not any(row.any() for row in buffers.get_buf(1))


@pytest.mark.parametrize("width", [0, 4])
def test_empty_batches_and_no_room_for_top_logprobs(device, width):
    buffers = MetadataBuffers(2, width, device)
    buffers.write([], [])
    buffers.set_buf_by_batch(torch.empty(0), [], None)
    buffers.write([1], [FirstToken(3)])
    assert buffers.read([]) == []
    assert buffers.read([1]) == [FirstToken(3)]


def test_a_request_fills_its_slot(device):
    buffers = MetadataBuffers(2, 4, device)
    lists = {"token_logprobs_val": [-1.5], "token_logprobs_idx": [8]}
    buffers.set_buf(request(1, 8, **lists, top_logprobs_val=[[-1.0, -1.5]], top_logprobs_idx=[[2, 8]]))
    assert buffers.read([1]) == [FirstToken(8, logprob=-1.5, top_logprobs=[(2, -1.0), (8, -1.5)])]
    assert buffers.output_token_logprobs_idx[1, 0] == 8


@pytest.mark.parametrize("on_host", [False, True])
def test_a_batch_takes_the_sampled_tokens_own_logprob(device, on_host):
    buffers = MetadataBuffers(6, 3, "cpu" if on_host else device)
    buffers.write(range(6), [FULL] * 6)
    ids, cached = torch.tensor([[10, 20, 30], [1, 2, 3]], device=device)
    buffers.set_buf_by_batch(ids, [4, 0, 2], logits(device), [(2, 2), (1, 0)], [(2, 2), (0, 4)], cached)
    assert buffers.read([4, 0, 2, 1]) == [
        FirstToken(10, top_logprobs=[(5, -0.25), (6, -4.0)], cached_tokens=1),
        FirstToken(20, logprob=-2.0, cached_tokens=2),
        FirstToken(30, logprob=-3.0, top_logprobs=[(30, -3.0)], cached_tokens=3),
        FULL,
    ]
    assert buffers.output_token_logprobs_idx[:, 0].tolist() == [20, 7, 30, 7, 0, 7]
    assert buffers.output_top_logprobs_idx[2].tolist() == [30, 0, 0]


def test_hundreds_of_top_logprobs_given_as_tensors(device):
    buffers, ids = MetadataBuffers(2, 300, device), torch.arange(290).view(1, 1, -1)
    output = SimpleNamespace(next_token_top_logprobs_val=-ids.float(), next_token_top_logprobs_idx=ids)
    buffers.set_buf_by_batch(torch.tensor([5, 0, 6])[::2], [0, 1], output, None, [(0, 1)])
    assert buffers.read([0, 1]) == [FirstToken(5), FirstToken(6, top_logprobs=[(n, -n) for n in range(290)])]


def test_too_many_top_logprobs_do_not_stop_the_batch():
    buffers = MetadataBuffers(3, 1)
    with pytest.warns(UserWarning, match="max_top_logprobs_num"):
        buffers.set_buf_by_batch(torch.tensor([1, 2, 3]), [0, 1, 2], logits("cpu"), None, [(0, 0), (2, 2)])
    assert [token.top_logprobs for token in buffers.read([0, 2])] == [((5, -0.25),), ((30, -3.0),)]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda b: b.write([0], [FULL]), "3 top logprobs exceed"),
        (lambda b: b.write([0, 1], [FirstToken(1)]), "do not fit"),
        (lambda b: b.clear([0, 0]), "twice"),
        (lambda b: b.clear([0, 2]), "from 0 to 1"),
        (lambda b: b.set_buf(request(0, 2**31)), "32-bit"),
        (lambda b: b.read([-1]), "from 0 to 1"),
        (lambda b: b.set_buf(request(None, 1)), "from 0 to 1"),
        (lambda b: b.set_buf_by_batch(torch.tensor([1, 2]), [0], None), "output_ids has shape"),
        (lambda b: b.set_buf_by_batch(torch.tensor([1]), [0], logits("cpu"), [(3, 0)]), "3 rows"),
        (lambda b: b.set_buf_by_batch(torch.tensor([1]), [0], logits("cpu"), [(0, 1)]), "slot 1"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, words):
    buffers = MetadataBuffers(2, 2)
    buffers.write([0], [FirstToken(5, logprob=-1.0)])
    with pytest.raises(ValueError, match=words):
        mistake(buffers)
    assert buffers.read([0]) == [FirstToken(5, logprob=-1.0)]


@gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_batch_does_not_wait_for_the_stream(device):
    buffers, ids, output = (
        MetadataBuffers(4, 20_000, "cuda"),
        torch.tensor([1, 2, 3], device="cuda"),
        logits("cuda"),
    )
    buffers.set_buf_by_batch(ids, [0, 1, 2], output, [(0, 0)], [(0, 0)], ids)
    buffers.write([3], [FirstToken(0, top_logprobs=[(0, 0.0)] * 20_000)])
    torch.cuda.synchronize()
    with busy_stream():
        buffers.set_buf_by_batch(ids, [2, 1, 0], output, [(0, 2)], [(0, 2)], ids)
        for count in (2000, 20_000):
            buffers.write([3], [FirstToken(count, top_logprobs=[(5, -1.0)] * count)])
    assert buffers.read([3]) == [FirstToken(20_000, top_logprobs=[(5, -1.0)] * 20_000)]
    assert [token.id for token in buffers.read([0, 1, 2])] == [3, 2, 1]
