"""Awaits transfers from asyncio. Both sides share one process here, to keep the example short."""

import asyncio

import torch

import pdfsm


class Endings:
    """Turns an endpoint's final events into futures."""

    def __init__(self, endpoint):
        self.endpoint, self.futures = endpoint, {}

    async def pump(self):
        while True:
            # Only `wait` leaves the event loop's thread. Its timeout bounds how long it outlives a cancel.
            await asyncio.to_thread(self.endpoint.wait, 1.0)
            for event in self.endpoint.poll():
                if not isinstance(event, pdfsm.Bootstrapped):
                    self.futures.pop(event.request_id).set_result(event)

    async def of(self, request_id):
        """Await this in the step that registers the request. When it ends, the pages are free."""
        future = self.futures[request_id] = asyncio.get_running_loop().create_future()
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self.endpoint.abort(request_id, "its task was cancelled")
            await future
            raise


async def send(endings, room, pages):
    endings.endpoint.register(str(room), room)
    endings.endpoint.send(str(room), pages, num_tokens=16 * len(pages))
    return await endings.of(str(room))


async def receive(endings, port, room, pages):
    endings.endpoint.register(str(room), pdfsm.BootstrapInfo("127.0.0.1", port, room))
    endings.endpoint.receive(str(room), pages, num_tokens=16 * len(pages))
    return await endings.of(str(room))


async def main():
    source, destination = torch.rand(8, 16, 4, 8), torch.zeros(8, 16, 4, 8)
    with (
        pdfsm.KVSender(pdfsm.KVCache.from_layers([source]), pdfsm.Config(port=0)) as sender,
        pdfsm.KVReceiver(pdfsm.KVCache.from_layers([destination])) as receiver,
    ):
        sent, received = Endings(sender), Endings(receiver)
        pumps = [asyncio.create_task(endings.pump()) for endings in (sent, received)]
        print(*await asyncio.gather(send(sent, 1, [0, 1]), receive(received, sender.port, 1, [5, 2])))
        print("the bytes match:", torch.equal(destination[[5, 2]], source[[0, 1]]))
        try:
            await asyncio.wait_for(receive(received, sender.port, 2, [3]), timeout=0.1)
        except TimeoutError:
            print("nobody sent room 2; requests in flight:", receiver.stats().in_flight)
        for pump in pumps:
            pump.cancel()


if __name__ == "__main__":
    asyncio.run(main())
