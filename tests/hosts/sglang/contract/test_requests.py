"""How a request begins and ends, and when its pages are safe."""

import concurrent.futures
from unittest import mock

import numpy as np
import pytest
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.runtime_context import get_disagg, get_schedule

from tests.engine import checkpoints
from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import (
    DESTINATION,
    ROOM,
    SOURCE,
    Pair,
    check_pages,
    check_transfer,
    outcome,
    pair_of,
    scramble,
)


def test_pages_that_prefill_frees_at_once_are_never_a_success(address):
    with pair_of(address, queues.mha) as pair:
        sender, receiver = pair.open()
        sender.init(len(SOURCE), 0)
        sender.send(np.int32(SOURCE), [])
        sender.abort()
        sender.clear()
        scramble(pair.managers[0].kv_args, 9)
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: receiver.poll() in (KVPoll.Failed, KVPoll.Success))
        assert receiver.poll() == KVPoll.Failed and receiver.failed_by_requested_abort()
        check_transfer(pair)


def test_decode_frees_its_pages_only_after_the_final_event(address):
    with pair_of(address, queues.mha) as pair:
        sender, receiver = pair.open()
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: sender.poll() == KVPoll.WaitingForInput)
        sender.init(len(SOURCE), 0)
        sender.send(np.int32(SOURCE[:3]))
        with pytest.raises(KVTransferError, match="another rank failed it"):
            receiver.failure_exception()
        assert pair.managers[1].endpoint.stats().in_flight == 0
        pair.until(lambda: sender.poll() == KVPoll.Failed)


def test_a_retracted_request_uses_its_room_again(address):
    with pair_of(address, queues.mha) as pair:
        for seed in range(3):
            scramble(pair.managers[0].kv_args, 10 + seed)
            check_transfer(pair)


def test_memory_can_be_released_and_resumed(address):
    with pair_of(address, queues.mha) as pair:
        _, receiver = pair.open(5)
        for manager in pair.managers:
            manager.deregister_buffer_to_engine()
        assert receiver.poll() == KVPoll.Failed
        for manager in pair.managers:
            manager.register_buffer_to_engine()
            pair.enter_context(manager.endpoint)
        check_transfer(pair)


@pytest.mark.parametrize("room", [0, -1, None, 1 << 64])
def test_a_bad_room_fails_only_its_request(address, room):
    with pair_of(address, queues.mha) as pair:
        for handle in pair.open(room):
            assert handle.poll() == KVPoll.Failed
            with pytest.raises(KVTransferError, match="bootstrap_room must be"):
                handle.failure_exception()
        check_transfer(pair)


@pytest.mark.parametrize(
    ("is_on", "is_low_first", "expected"), [(True, False, 5), (True, True, -5), (False, False, 0)]
)
def test_the_request_s_priority_reaches_the_receiver(address, is_on, is_low_first, expected):
    options = {"enable_priority_scheduling": is_on, "schedule_low_priority_values_first": is_low_first}
    with pair_of(address, queues.mha) as pair, get_schedule().override(**options):
        endpoint = pair.managers[1].endpoint
        endpoint.receive = mock.Mock(wraps=endpoint.receive)
        assert outcome(pair, [queues.request(address, ROOM, priority=5) for _ in range(2)]) == "served"
        assert endpoint.receive.call_args.kwargs["priority"] == expected


def test_a_request_is_found_by_sglang_s_own_id(address):
    with pair_of(address, queues.mha) as pair:
        for room, rid in enumerate(["chat-1", "\ud800\u4e16" * 2000], 1):
            assert outcome(pair, [queues.request(address, room, rid=rid) for _ in range(2)]) == "served"
        assert all(each.endpoint.story("chat-1@1").moved_bytes for each in pair.managers)


def test_requests_that_share_an_id_are_served_side_by_side(address):
    with pair_of(address, queues.mha) as pair:
        for sender, receiver in [pair.open(room) for room in (1, 2)]:
            assert outcome(pair, handles=(sender, receiver)) == "served"


def test_a_server_that_stops_finishes_the_transfer_under_way(address):
    with pair_of(address, queues.mha) as pair, concurrent.futures.ThreadPoolExecutor(1) as pool:
        (sender, receiver), (prefill, decode) = pair.open(), pair.managers
        sender.init(len(SOURCE), 3)
        sender.send(np.int32(SOURCE), [])
        stopping = pool.submit(pair.queues[0].scheduler.release_host_resources)
        assert not concurrent.futures.wait([stopping], 0.2).done
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        decode.teardown()
        stopping.result()
        assert sender.poll() == receiver.poll() == KVPoll.Success
        check_pages(*(each.token_to_kv_pool for each in pair.queues))
        with pytest.raises(ValueError, match="closed"):
            prefill.endpoint.register("late", 5)


def test_two_servers_swap_roles_and_remember_their_updated_weights(address):
    def switched(old, role):
        built = queues.queue(role, (old.token_to_kv_pool, None))
        built.scheduler = old.scheduler
        return built

    with pair_of(address, queues.mha) as pair:
        for each in pair.queues:
            each.scheduler.tp_worker.model_runner.model.load_weights(checkpoints.weights(1).items())
        check_transfer(pair)
        model_id = pair.managers[0].config.model_id
        for each in pair.queues:
            assert each.kv_manager.supports_role_switch
            each.kv_manager.teardown()
            assert each.scheduler.ingest_requests is list
    with Pair(address, map(switched, pair.queues[::-1], ("prefill", "decode"))) as swapped:
        check_transfer(swapped)
        assert swapped.managers[0].config.model_id == model_id


class TestPrefillComplete:
    @pytest.fixture
    def pair(self, address):
        with (
            get_disagg().override(disaggregation_decode_allocation_policy="prefill_complete"),
            pair_of(address, queues.mha) as pair,
        ):
            yield pair

    @staticmethod
    def computing(pair):
        sender, receiver = pair.open()
        pair.until(lambda: pair.managers[1].endpoint.status(f"r@{ROOM}") == "Bootstrapped")
        assert sender.poll() == receiver.poll() == KVPoll.Bootstrapping
        return sender, receiver

    def test_decode_asks_for_pages_only_once_prefill_has_computed(self, pair):
        sender, receiver = self.computing(pair)
        sender.init(len(SOURCE), 3)
        sender.send(np.int32(SOURCE), [])
        sender.mark_prefill_complete()
        pair.until(lambda: receiver.poll() == KVPoll.WaitingForInput)
        assert sender.poll() == KVPoll.Bootstrapping
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: sender.poll() == receiver.poll() == KVPoll.Success)
        check_pages(*(each.token_to_kv_pool for each in pair.queues))

    def test_a_cancel_in_mid_prefill_reaches_decode(self, pair):
        sender, receiver = self.computing(pair)
        sender.abort()
        pair.until(lambda: receiver.poll() == KVPoll.Failed)
        assert receiver.failed_by_requested_abort()

    def test_kv_from_before_an_update_is_not_sent_under_the_new_id(self, pair):
        sender, _ = self.computing(pair)
        pair.queues[0].scheduler.tp_worker.model_runner.model.load_weights(checkpoints.weights(1).items())
        sender.init(len(SOURCE), 3)
        sender.send(np.int32(SOURCE), [])
        with pytest.raises(KVTransferError, match="updated while it was in flight"):
            sender.failure_exception()
