"""The three schedulers. Each is a loop that polls pdfsm for events, then runs one forward pass.

Every rank of a stage runs the same loop. They stay in step with no further talk, because what they do
follows from the events, and pdfsm gives all ranks the same ones. Pipeline stages get theirs at different
times, so all take the requests in the router's order.
"""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Literal

import torch

import pdfsm
from pdfsm.demo.engine import AXES, Engine, pages_for
from pdfsm.demo.errors import StageFailed
from pdfsm.demo.messages import Arrived, Computed, Decoded, Entered, Finished, Job, Ready, Request
from pdfsm.demo.pipeline import Pipeline
from pdfsm.demo.processes import Rank

HOST = "127.0.0.1"
_IDLE_S = 0.05
_TOP_LOGPROBS = 5


def encode(job: Job, rank: Rank) -> None:
    network = job.model.load(job.options.device)
    with pdfsm.EmbeddingSender(_config(job), device=job.options.device) as sender:
        link = _Link(sender, "embedding", job, rank)
        rank.start(Ready(port=sender.port))
        for request in job.requests:
            sender.register(request.id, room=request.room)
        while link.unfinished:
            for request, event in link.poll():
                if isinstance(event, pdfsm.Bootstrapped):
                    assert request.prompt is not None
                    started_s = time.monotonic()
                    rows = job.model.embed_image(network, request.prompt)
                    rank.tell(_computed(request, started_s))
                    sender.send(request.id, rows)
            link.wait()
        rank.tell(Finished())
        rank.wait_for_the_others()


def prefill(job: Job, rank: Rank) -> None:
    engine, cache = _engine(job, rank, "prefill")
    with contextlib.ExitStack() as stack:
        sender = stack.enter_context(_open_sender(job, rank, cache))
        links = [_Link(sender, "kv", job, rank)]
        if job.options.layerwise:
            engine.after_layer = sender.step_counter.record_cache
        receiver = None
        has_images = any(request.prompt and request.prompt.image_rows for request in job.requests)
        if has_images and rank.pipeline.stage == 0:
            receiver = pdfsm.EmbeddingReceiver(_config(job), group=rank.group, device=job.options.device)
            links.insert(0, _Link(stack.enter_context(receiver), "embedding", job, rank))
        ports = rank.start(Ready(port=sender.port, heads=engine.heads, layers=engine.layers))
        for request in job.requests:
            if receiver:
                receiver.register(request.id, [_image_item(job, request, ports["encode"])])
            sender.register(request.id, room=request.room)
        _prefill_loop(job, rank, engine, sender, links)
        rank.tell(links[0].totals(engine) if receiver else Finished(tokens_run=engine.tokens_run))
        rank.wait_for_the_others()


def _open_sender(job: Job, rank: Rank, cache: pdfsm.KVCache) -> pdfsm.KVSender:
    """The first pipeline stage serves bootstrap for all."""
    if rank.pipeline.stage == 0:
        sender = pdfsm.KVSender(cache, _config(job, rank.pipeline), group=rank.group)
        rank.pipeline.share(sender.port, from_last=False)
        return sender
    server = HOST, rank.pipeline.share(0, from_last=False)
    return pdfsm.KVSender(cache, _config(job, rank.pipeline, server), group=rank.group)


def _prefill_loop(job: Job, rank: Rank, engine: Engine, sender: pdfsm.KVSender, links: list[_Link]) -> None:
    waiting, queued = collections.deque(job.requests), set[str]()
    images: dict[str, torch.Tensor] = {}
    pages: dict[str, list[int]] = {}
    while links[-1].unfinished:
        for link in links:
            for request, event in link.poll():
                if isinstance(event, pdfsm.EmbeddingsReady):
                    images[request.id] = event.embeddings[0]
                elif isinstance(event, pdfsm.Bootstrapped) and link.name == "kv":
                    queued.add(request.id)
                elif isinstance(event, pdfsm.Succeeded):
                    engine.release(pages.pop(request.id))
        is_queued = bool(waiting) and waiting[0].id in queued
        if not (is_queued and (len(links) == 1 or waiting[0].id in images)):
            (links[0] if is_queued else links[-1]).wait()
            continue
        request = waiting.popleft()
        pages[request.id] = engine.allocate(request.prompt_tokens)
        _run_prompt(job, rank, engine, sender, request, pages[request.id], images.pop(request.id, None))


def _run_prompt(
    job: Job,
    rank: Rank,
    engine: Engine,
    sender: pdfsm.KVSender,
    request: Request,
    pages: list[int],
    image: torch.Tensor | None,
) -> None:
    assert request.prompt is not None
    if job.options.layerwise:
        # Handed over before it exists: each layer leaves once `record_cache` has counted it.
        step = sender.begin_forward()
        sender.send(request.id, pages, num_tokens=request.prompt_tokens, ready=step, first_token=pdfsm.LATER)
    started_s = time.monotonic()
    logprobs = engine.forward(request.prompt.ids, 0, pages, image)
    token = _sample(logprobs) if rank.pipeline.is_last else None
    computed = _computed(request, started_s)
    if job.options.layerwise:
        sender.set_first_token(request.id, token)
    else:
        sender.send(request.id, pages, num_tokens=request.prompt_tokens, first_token=token)
    rank.tell(computed)


def decode(job: Job, rank: Rank) -> None:
    engine, cache = _engine(job, rank, "decode")
    pages: dict[str, list[int]] = {}
    waiting, running = collections.deque(job.requests), dict[str, Iterator[Decoded]]()
    with pdfsm.KVReceiver(cache, _config(job, rank.pipeline), group=rank.group) as receiver:
        link = _Link(receiver, "kv", job, rank)
        port = rank.start(Ready(heads=engine.heads, layers=engine.layers))["prefill"]
        for request in job.requests:
            receiver.register(request.id, pdfsm.BootstrapInfo(HOST, port, request.room))
        while waiting:
            for request, event in link.poll():
                if isinstance(event, pdfsm.Bootstrapped):
                    pages[request.id] = engine.allocate(request.prompt_tokens + job.options.max_new_tokens)
                    receiver.receive(request.id, pages[request.id], num_tokens=request.prompt_tokens)
                elif isinstance(event, pdfsm.RemotePrefillDone):
                    assert event.first_token is not None
                    rank.tell(Arrived(request.id, time.monotonic()))
                    running[request.id] = _generate(
                        job, engine, request, pages.pop(request.id), event.first_token
                    )
            if waiting[0].id not in running:
                link.wait()
            elif step := next(running[waiting[0].id], None):
                rank.tell(step)
            else:
                waiting.popleft()
        rank.tell(link.totals(engine))
        rank.wait_for_the_others()


def _generate(
    job: Job, engine: Engine, request: Request, pages: list[int], first: pdfsm.FirstToken
) -> Iterator[Decoded]:
    """Greedy decoding from the received cache, one token per step."""
    if job.options.zero_kv:
        engine.zero(pages)
    tokens = [first.id]
    while len(tokens) < job.options.max_new_tokens and tokens[-1] not in job.model.stop_ids:
        yield Decoded(request.id, first, tuple(tokens), last=False)
        logprobs = engine.forward(tokens[-1:], request.prompt_tokens + len(tokens) - 1, pages)
        tokens.append(engine.pipeline.share(int(logprobs.argmax()), from_last=True))
    engine.release(pages)
    yield Decoded(request.id, first, tuple(tokens), last=True)


def _config(
    job: Job, pipeline: Pipeline | None = None, server: tuple[str, int] | None = None
) -> pdfsm.Config:
    stage, stages = (pipeline.stage, pipeline.stages) if pipeline else (0, 1)
    return pdfsm.Config(
        host=HOST, port=0, bootstrap=server, pp_rank=stage, pp_size=stages, transport=job.options.transport
    )


def _engine(job: Job, rank: Rank, stage: str) -> tuple[Engine, pdfsm.KVCache]:
    # Twice what is needed, so that a request's pages lie scattered among unused ones.
    pages = 2 * sum(pages_for(request.prompt_tokens + job.options.max_new_tokens) for request in job.requests)
    engine = Engine(
        job.model, job.options.device, pages, seed=stage, group=rank.group, pipeline=rank.pipeline
    )
    cache = pdfsm.KVCache.from_layers(
        engine.keys,
        engine.values,
        axes=AXES,
        total_heads=job.model.shape.kv_heads,
        first_layer=engine.layers.start,
    )
    return engine, cache


def _image_item(job: Job, request: Request, port: int) -> pdfsm.EmbeddingItem:
    assert request.prompt is not None
    info = pdfsm.BootstrapInfo(HOST, port, request.room)
    return pdfsm.EmbeddingItem(info, request.prompt.image_rows, job.model.shape.hidden, torch.float32)


def _sample(logprobs: torch.Tensor) -> pdfsm.FirstToken:
    best, top = int(logprobs.argmax()), logprobs.topk(_TOP_LOGPROBS)
    ranked = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return pdfsm.FirstToken(best, logprob=float(logprobs[best]), top_logprobs=ranked)


def _computed(request: Request, started_s: float) -> Computed:
    now_s = time.monotonic()
    return Computed(request.id, now_s, now_s - started_s)


class _Link:
    """Polls one endpoint, and reports what its state machines did to the router for display."""

    def __init__(
        self,
        endpoint: pdfsm.KVSender | pdfsm.KVReceiver | pdfsm.EmbeddingSender | pdfsm.EmbeddingReceiver,
        name: Literal["embedding", "kv"],
        job: Job,
        rank: Rank,
    ) -> None:
        self._endpoint, self.name, self._rank = endpoint, name, rank
        self.unfinished = {request.id: request for request in job.requests}
        self._states_told: collections.Counter[str] = collections.Counter()

    def poll(self) -> list[tuple[Request, pdfsm.Event]]:
        events = [(self.unfinished[event.request_id], event) for event in self._endpoint.poll()]
        for request_id in self.unfinished:
            self._tell_states(request_id)
        for request, event in events:
            if isinstance(event, pdfsm.Failed):
                raise StageFailed(f"request {request.id} ended in {event.reason.value}: {event.detail}")
            if not isinstance(event, pdfsm.Bootstrapped):
                del self.unfinished[request.id]
        return events

    def wait(self) -> None:
        self._endpoint.wait(_IDLE_S)

    def totals(self, engine: Engine) -> Finished:
        return Finished(
            tokens_run=engine.tokens_run,
            bytes_received=self._endpoint.stats().bytes_moved,
            transport=next(iter(self._endpoint.transports().values()), None),
        )

    def _tell_states(self, request_id: str) -> None:
        story = self._endpoint.story(request_id)
        if story is None or not story.steps:
            return
        states = [(story.steps[0].time_s, story.steps[0].source)]
        states += [(step.time_s, step.dest) for step in story.steps if step.source != step.dest]
        for time_s, state in states[self._states_told[request_id] :]:
            self._rank.tell(Entered(request_id, time_s, self.name, state))
        self._states_told[request_id] = len(states)
