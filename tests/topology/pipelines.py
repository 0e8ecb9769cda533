"""A pipeline is a list of sides, one for each stage."""

import pdfsm
from tests.cluster import endings, shuffled_pair

TOKEN = pdfsm.FirstToken(7, logprob=-0.5)


def senders(cluster, shapes, ranks=None, size=None, server=None, **config):
    """`size` may exceed the stages that start. Without a `server`, the first stage serves bootstrap."""
    stages = []
    for stage, (shape, count) in enumerate(zip(shapes, ranks or [1] * len(shapes), strict=True)):
        place = {"pp_rank": stage, "pp_size": size or len(shapes), "bootstrap": server}
        stages.append(cluster.sender(shape, count, **place, **config))
        server = "127.0.0.1", stages[0].port
    return stages


def receivers(cluster, shapes, ranks=None, **config):
    return [
        cluster.receiver(shape, count, pp_rank=stage, pp_size=len(shapes), **config)
        for stage, (shape, count) in enumerate(zip(shapes, ranks or [1] * len(shapes), strict=True))
    ]


def table(stage, side):
    """Each stage has a page table of its own."""
    return shuffled_pair(10 + stage)[side]


def register(prefill, decode, request_id="r", room=1, **options):
    for stage in prefill:
        stage.register(request_id, room, **options)
    for stage in decode:
        stage.register(request_id, prefill[0].info(room))


def receive(decode, request_id="r", seed=1, num_tokens=30, prefix_tokens=0):
    for number, stage in enumerate(decode):
        stage.expect(table(number, 1), num_tokens, seed, prefix_tokens)
        stage.receive(request_id, table(number, 1), num_tokens, prefix_tokens=prefix_tokens)


def send(prefill, request_id="r", seed=1, num_tokens=30):
    """The earlier stages' tokens must be ignored, also one that never comes."""
    for number, stage in enumerate(prefill):
        token = TOKEN if number == len(prefill) - 1 else [pdfsm.FirstToken(1), pdfsm.LATER][number % 2]
        stage.fill(table(number, 0), num_tokens, seed)
        stage.send(request_id, table(number, 0), num_tokens, first_token=token)


def succeed(prefill, decode, request_id="r"):
    done = [pdfsm.RemotePrefillDone(request_id, TOKEN)] * len(decode)
    assert endings(request_id, *prefill, *decode) == [pdfsm.Succeeded(request_id)] * len(prefill) + done
    assert all(stage.is_intact() for stage in (*prefill, *decode))
