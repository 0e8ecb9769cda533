"""The tests of other folders that depend most on the transport, again over `tcp`."""

# ruff: noqa: F401

import pytest

from tests.conftest import path_params
from tests.embedding.test_transfer import (
    test_a_large_item_leaves_without_staging,
    test_no_tensor_is_kept_after_the_final_event,
)
from tests.faults.test_capacity import (
    test_a_request_larger_than_the_ring_is_split,
    test_scattered_pages_of_a_deep_model,
)
from tests.faults.test_costs import (
    test_a_burst_of_64_requests_shares_a_few_copies_and_writes,
    test_a_receiver_has_no_python_thread_per_peer,
    test_a_sender_has_no_python_thread_per_peer,
)
from tests.faults.test_late_writes import (
    test_a_healthy_transfer_survives_the_fence,
    test_a_write_after_the_fence_changes_nothing,
)
from tests.faults.test_lost_peers import (
    test_a_frozen_sender_delays_no_other,
    test_a_receiver_that_freezes_before_the_first_write_delays_no_other,
)
from tests.faults.test_shortages import (
    test_a_connection_that_finds_no_memory_fails_alone,
    test_each_allocation_of_a_start_may_fail_and_leaves_nothing,
    test_memory_that_cannot_be_opened_again_after_a_fence_is_tried_once_more,
)
from tests.faults.test_tools import test_a_short_soak
from tests.ops.test_deployment import (
    test_a_forked_helper_keeps_no_port_and_cannot_use_the_endpoint,
    test_closed_endpoints_keep_no_descriptor_without_the_garbage_collector,
)
from tests.transfer.test_main_job import (
    test_ipv6,
    test_many_requests_between_many_peers,
    test_whole_request_prefix_hit_and_full_hit,
)


@pytest.fixture(params=path_params("tcp_staged", "tcp_direct"))
def path(request):
    return request.param


@pytest.fixture(params=path_params("tcp_staged"))
def transport(request):
    return request.param
