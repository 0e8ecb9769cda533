"""When prefill reads its page tables and its pages."""

import time
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVPoll

from pdfsm.engine.passes import is_worth_hiding
from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import DESTINATION, SOURCE, check_pages, pair_of


class Event:
    """In place of CUDA's."""

    has_fired = False

    def query(self):
        return self.has_fired


def test_a_page_table_is_read_only_once_it_has_come_from_the_gpu(address):
    with pair_of(address, queues.mha) as pair:
        (sender, receiver), table, copied = pair.open(), torch.zeros(len(SOURCE), dtype=torch.int32), Event()
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: sender.poll() != KVPoll.Bootstrapping)
        sender.init(len(SOURCE), 3)
        sender.send(table, [], 80, indices_event=copied)
        assert sender.poll() == KVPoll.Transferring
        table[:], copied.has_fired = torch.tensor(SOURCE), True
        pair.queues[0].scheduler.process_batch_result(None, SimpleNamespace(copy_done=Event()))
        while receiver.poll() == KVPoll.Transferring:  # Prefill is asleep through a pass.
            time.sleep(0.001)
        check_pages(*(each.token_to_kv_pool for each in pair.queues))


class TestLayerByLayer:
    @staticmethod
    def forward(pair, room, layers, before_layer=lambda layer: None):
        """Each layer's pages hold something else until it has run."""
        requests = [queues.request(pair.address, room) for _ in range(2)]
        (sender, receiver), req, prefill = pair.open(room, requests), requests[0], pair.queues[0]
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: sender.poll() != KVPoll.Bootstrapping)
        sender.init(len(SOURCE), 3)
        req.kv.req_pool_idx, req.pending_bootstrap, req.extend_end = 1, False, 80
        prefill.req_to_token_pool.req_to_token[1, :80] = (
            torch.tensor(SOURCE)[:, None] * 16 + torch.arange(16)
        ).flatten()

        def run(attention):
            for layer in layers:
                attention.forward(None, None, None, SimpleNamespace(layer_id=layer))
                before_layer(layer)
                prefill.token_to_kv_pool.k_buffer[layer].uniform_()

        extend = SimpleNamespace(is_extend=lambda: True)
        batch = SimpleNamespace(
            reqs=[req], chunked_req=None, hicache_consumer_index=-1, forward_mode=extend, run=run
        )
        prefill.scheduler.model_worker.forward_batch_generation(batch)
        sender.send(np.int32(SOURCE), [], 80)
        pair.until(lambda: {sender.poll(), receiver.poll()} <= {KVPoll.Success, KVPoll.Failed})
        return receiver.poll()

    def test_each_layer_arrives_while_the_next_is_computed(self, address):
        def await_earlier_layers(layer):
            stats = pair.managers[1].endpoint.stats
            pair.until(lambda: stats().bytes_moved == (3 + layer) * 80 * 2 * queues.HEADS * 8 * 2)
            check_pages(*pools, range(layer))

        with pair_of(address, queues.mha) as pair:
            pools = [each.token_to_kv_pool for each in pair.queues]
            assert self.forward(pair, 1, range(3)) == KVPoll.Success
            assert self.forward(pair, 2, range(3), await_earlier_layers) == KVPoll.Success
            check_pages(*pools)

    def test_beside_a_gpu_only_a_slow_transfer_is_worth_hiding(self, address, monkeypatch):
        with pair_of(address, queues.mha) as pair:
            assert self.forward(pair, 1, range(3)) == KVPoll.Success
            manager, token_bytes = pair.managers[0], 3 * 2 * queues.HEADS * 8 * 2
            sender, enough = manager.endpoint, -(-(48 << 20) // token_bytes)
            assert [is_worth_hiding(sender, each) for each in (enough - 1, enough)] == [False, True]
            monkeypatch.setattr(manager.endpoint, "transports", lambda: {0: SimpleNamespace(path="cuda_ipc")})
            assert not is_worth_hiding(sender, enough)

    def test_a_model_that_loops_over_its_layers_is_sent_after_its_pass(self, address):
        with pair_of(address, queues.mha) as pair:
            for room in 1, 2:
                assert self.forward(pair, room, [0, 1, 2] * 2, lambda _: time.sleep(0.01)) == KVPoll.Success
                check_pages(*(each.token_to_kv_pool for each in pair.queues))

    def test_a_loop_that_comes_as_a_surprise_fails_its_request(self, address):
        with pair_of(address, queues.mha) as pair:
            orders = range(3), [0, 1, 0, 2], [0, 1, 0, 2]
            endings = [self.forward(pair, 1 + room, each) for room, each in enumerate(orders)]
            assert endings == [KVPoll.Success, KVPoll.Failed, KVPoll.Success]
