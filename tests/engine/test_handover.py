import itertools
import json

import pytest

from pdfsm import Config
from pdfsm.engine.handover import ALL_PROMPTS, ALL_SAMPLES, ONE, PAIRED, HandOver, Place, Ticket, next_room

PLACES = [Place(*each) for each in itertools.product(range(3), range(3))]
SIGNING = Config(secret="shared")


@pytest.mark.parametrize(
    "ticket",
    [
        Ticket.of_rooms(7),
        Ticket.of_rooms([9, 8, 7]),
        Ticket(PAIRED, "x"),
        Ticket(ALL_SAMPLES, "a/1", "e", "c"),
    ],
)
def test_decode_derives_prefill_s_rooms_and_no_two_requests_share_one(ticket):
    params = json.loads(json.dumps(HandOver("::1", 8998, ticket).params(SIGNING)))
    found = HandOver.from_params(params, SIGNING, trusts_transfer_id=False)
    rooms = [ticket.room(place, b"mark") for place in PLACES]
    assert [found.source(place, b"mark").room for place in PLACES] == rooms
    assert len({*rooms, *map(next_room, rooms)}) == 2 * len(PLACES)


def test_a_first_sample_has_the_room_that_sglang_itself_would_use():
    assert [Ticket.of_rooms(7).room(Place(at)) for at in range(3)] == [7, 8, 9]
    assert [Ticket.of_rooms([30, 20]).room(Place(at, 0)) for at in range(2)] == [30, 20]


@pytest.mark.parametrize("name", ["xfer-a", "xfer-1"])
def test_a_transfer_id_names_one_room_whether_or_not_vllm_adds_the_prompt_s_number(name):
    assert Ticket(PAIRED, f"{name}-1").room(Place(1)) == Ticket(PAIRED, name).room(Place(1))


@pytest.mark.parametrize(("scope", "held"), [(ONE, [0]), (ALL_PROMPTS, [0, 3, 6])])
def test_a_prefill_that_ran_fewer_requests_has_no_room_for_the_others(scope, held):
    rooms = [Ticket(scope, "a/1", "e", "c").room(place, b"mark") for place in PLACES]
    assert [at for at, room in enumerate(rooms) if room is not None] == held


@pytest.mark.parametrize("rooms", [-1, 1 << 64, "7", 1.5, True, [], [1, None]])
def test_what_is_no_room_is_named(rooms):
    with pytest.raises(ValueError, match="bootstrap_room must be"):
        Ticket.of_rooms(rooms)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"remote_host": "127.0.0.2"}, "has signed them"),
        ({"remote_engine_id": "other"}, "has signed them"),
        ({"remote_request_id": "8//listed/"}, "has signed them"),
        ({"remote_request_id": "x//listed/"}, "does not come from pdfsm"),
        ({"remote_request_id": f"{1 << 64}//listed/"}, "does not come from pdfsm"),
        ({"remote_request_id": "cmpl-1"}, "does not come from pdfsm"),
        ({"remote_port": None}, "port must be"),
        ({"transfer_id": "x"}, "set trust_transfer_id"),
    ],
)
def test_parameters_that_a_client_has_changed_are_refused(change, message):
    params = HandOver("127.0.0.1", 8998, Ticket.of_rooms(7)).params(SIGNING)
    with pytest.raises(ValueError, match=message):
        HandOver.from_params(params | change, SIGNING, trusts_transfer_id=False)
