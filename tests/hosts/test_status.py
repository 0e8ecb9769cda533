"""`status`, and the handles of hosts that ask each request for its state."""

import pdfsm
from pdfsm.hosts.status import StatusHandles
from tests.cluster import endings, shuffled_pair, until
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


def test_status_is_the_state_as_of_the_last_poll_and_joins_no_collective(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, 2)
    assert receiver.status("r") == [None, None]
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.expect(DESTINATION, 30, 1)
    receiver.receive("r", DESTINATION, 30)
    sender.fill(SOURCE, 30, 1)
    sender.send("r", SOURCE, 30, first_token=pdfsm.LATER)
    until(receiver.is_intact)
    for _ in range(3):
        assert receiver.only(1).status("r") == ["Bootstrapping"]
    until(lambda: receiver.status("r") == ["Transferring"] * 2, receiver)
    sender.set_first_token("r", None)
    endings("r", sender, receiver)
    assert sender.status("r") + receiver.status("r") == ["Success"] * 3
    receiver.register("r", sender.info(2))
    assert receiver.status("r") == ["Bootstrapping"] * 2
    receiver.abort("r")
    until(lambda: receiver.status("r") == ["Failed"] * 2, receiver)


def test_all_handles_share_one_poll_a_round(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, 2)
    info = sender.info(0)

    def make_handles(host):
        poll, host.polls = host.endpoint.poll, 0

        def counted():
            host.polls += 1
            return poll()

        host.endpoint.poll, shared, host.handles = counted, StatusHandles(host.endpoint), []
        for room in range(50):
            host.endpoint.register(f"r{room}", pdfsm.BootstrapInfo(info.host, info.port, room))
            host.endpoint.receive(f"r{room}", [room], 4)
            host.handles.append(shared.add(f"r{room}"))
        host.endpoint.abort("r7")

    rounds = 0

    def states():
        nonlocal rounds
        rounds += 1
        first, second = receiver.run(lambda host: [each.poll() for each in host.handles])
        assert first == second
        return first

    receiver.run(make_handles)
    for room in range(50):
        sender.register(f"r{room}", room)
        sender.send(f"r{room}", [room], 4, first_token=pdfsm.FirstToken(room))
    until(lambda: states() == ["Success"] * 7 + ["Failed"] + ["Success"] * 42)
    assert max(receiver.run(lambda host: host.polls)) < rounds
    assert receiver.run(lambda host: host.handles[9].final_event.first_token.id) == [9, 9]
