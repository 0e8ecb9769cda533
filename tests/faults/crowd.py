"""Many receivers in one process. To a sender they are as many peers, and they freeze together."""

import pdfsm
from tests.cluster import shuffled_pair, until
from tests.pools import Pool


class Crowd:
    """Member `n` takes the request `f"{prefix}{n}"` from room `first_room + n`."""

    def __init__(self, cluster, shape, count, **config):
        def start(host):
            host.pools = [Pool(shape) for _ in range(count)]
            host.members = [pdfsm.KVReceiver(each.cache, pdfsm.Config(**config)) for each in host.pools]
            host.endings = {}

        self.side, self.count = cluster.side(), count
        self.side.run(start)

    def begin(self, sender, prefix, first_room, num_tokens, members=None):
        """All get the same values, each into pages of its own choice. Returns the requests' ids."""
        source, port = shuffled_pair(first_room)[0], sender.port
        rooms = {f"{prefix}{n}": first_room + n for n in members or range(self.count)}

        def receive(host):
            for name, room in rooms.items():
                destination, n = shuffled_pair(room)[1], room - first_room
                host.pools[n].snapshot()
                host.pools[n].expect(destination, num_tokens, first_room)
                host.members[n].register(name, pdfsm.BootstrapInfo("127.0.0.1", port, room))
                host.members[n].receive(name, destination, num_tokens)

        def send(host):
            host.pool.fill(source, num_tokens, first_room)
            for name, room in rooms.items():
                host.endpoint.register(name, room)
                host.endpoint.send(name, source, num_tokens)

        self.side.run(receive)
        sender.run(send)
        return list(rooms)

    def endings(self, sender, names):
        """The members' final events. Each matches the sender's, and a success has been checked."""

        def poll(host):
            for pool, member in zip(host.pools, host.members, strict=True):
                for event in member.poll():
                    assert not (isinstance(event, pdfsm.RemotePrefillDone) and pool.wrong_bytes())
                    if not isinstance(event, pdfsm.Bootstrapped):
                        host.endings[event.request_id] = event
            return host.endings.keys() >= set(names) and [host.endings[name] for name in names]

        events = until(lambda: self.side.run(poll)[0], sender)
        until(lambda: all(sender.final(name) for name in names), sender)
        for event in events:
            assert isinstance(event, pdfsm.Failed) == isinstance(sender.final(event.request_id), pdfsm.Failed)
        return events

    def succeed(self, sender, names):
        assert self.endings(sender, names) == [pdfsm.RemotePrefillDone(name) for name in names]
