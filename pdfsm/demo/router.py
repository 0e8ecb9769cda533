"""The demo's main process: hands the requests to the stages, follows them, and checks the answers."""

from __future__ import annotations

import collections
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import torch

from pdfsm.demo import processes, report, stages
from pdfsm.demo.display import Display
from pdfsm.demo.errors import BadRequest, StageFailed
from pdfsm.demo.messages import (
    Arrived,
    Computed,
    Decoded,
    Entered,
    Finished,
    Job,
    Note,
    Options,
    Ready,
    Request,
    Stage,
)
from pdfsm.demo.model import Model, Prompt, Reference
from pdfsm.demo.pipeline import Pipeline
from pdfsm.demo.processes import Seat, Work

if TYPE_CHECKING:
    from PIL.Image import Image


@attrs.define
class _Ledger:
    """The notes that the report is made from."""

    ready: dict[Seat, Ready] = attrs.Factory(dict)
    finished: dict[Seat, Finished] = attrs.Factory(dict)
    computed: dict[str, Computed] = attrs.Factory(dict)
    arrived: dict[str, Arrived] = attrs.Factory(dict)
    decoded: dict[str, dict[int, Decoded]] = attrs.Factory(lambda: collections.defaultdict(dict))

    def add(self, seat: Seat, note: Note) -> None:
        match note:
            case Ready():
                self.ready[seat] = note
            case Finished():
                self.finished[seat] = note
            case Computed() if seat.stage == "prefill" and seat.rank == 0 and seat.pipeline.is_last:
                self.computed[note.request_id] = note
            case Arrived() if seat.rank == 0:
                self.arrived[note.request_id] = note
            case Decoded():
                self.decoded[note.request_id][seat.place] = note

    def heads(self, stage: Stage) -> list[list[int]]:
        by_rank = {seat.rank: list(note.heads) for seat, note in self.ready.items() if seat.stage == stage}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def layers(self, stage: Stage) -> list[list[int]]:
        held = {note.layers for seat, note in self.ready.items() if seat.stage == stage}
        return sorted(map(list, held))

    def totals(self, stage: Stage) -> list[Finished]:
        return [note for seat, note in self.finished.items() if seat.stage == stage]


def run(
    model: Model, options: Options, texts: Sequence[str], image: Image | None, display: Display
) -> report.Report:
    _check_ranks(model, options)
    prompts = [_tokenize(model, options, text, image) for text in texts]
    requests = [
        Request(id=f"#{number}", room=secrets.randbits(63), prompt_tokens=len(prompt.ids), prompt=prompt)
        for number, prompt in enumerate(prompts, 1)
    ]
    job = Job(model, options, requests)
    display.plan(job, texts)
    ledger = _serve(job, image is not None, display)
    display.status("generating again in one process, to compare")
    with torch.no_grad():
        network = model.load(options.device)
        references = [model.generate(network, prompt, options.max_new_tokens) for prompt in prompts]
    answers = [_answer(model, ledger, *each) for each in zip(requests, texts, references, strict=True)]
    return _report(job, ledger, answers)


def _check_ranks(model: Model, options: Options) -> None:
    shape = model.shape
    for flag, ranks in (("--prefill-tp", options.prefill_tp), ("--decode-tp", options.decode_tp)):
        if not shape.splits_over(ranks):
            possible = [str(count) for count in range(1, shape.query_heads + 1) if shape.splits_over(count)]
            raise BadRequest(
                f"{flag} {ranks} does not split the {shape.query_heads} query and {shape.kv_heads} KV heads "
                f"of {model.name}: choose from {', '.join(possible)}"
            )
    for flag, count in (("--prefill-pp", options.prefill_pp), ("--decode-pp", options.decode_pp)):
        if count > shape.layers:
            raise BadRequest(f"{flag} {count} is more than the {shape.layers} layers of {model.name}")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise BadRequest(f"--device cuda needs a GPU, and torch {torch.__version__} finds none")


def _tokenize(model: Model, options: Options, text: str, image: Image | None) -> Prompt:
    prompt = model.tokenize(text, image)
    if len(prompt.ids) + options.max_new_tokens > model.shape.max_tokens:
        raise BadRequest(
            f"a prompt of {len(prompt.ids)} tokens and {options.max_new_tokens} new ones exceed "
            f"the {model.shape.max_tokens} that {model.name} takes"
        )
    return prompt


def _serve(job: Job, has_image: bool, display: Display) -> _Ledger:
    options, ledger = job.options, _Ledger()
    blind = attrs.evolve(job, requests=[attrs.evolve(request, prompt=None) for request in job.requests])
    ranks: dict[Seat, tuple[Work, Job]] = {Seat("encode", 0, 1): (stages.encode, job)} if has_image else {}
    ranks |= dict.fromkeys(_seats("prefill", options.prefill_tp, options.prefill_pp), (stages.prefill, job))
    ranks |= dict.fromkeys(_seats("decode", options.decode_tp, options.decode_pp), (stages.decode, blind))
    display.status(f"starting {len(ranks)} processes")
    with processes.running(ranks) as cluster:
        for seat, note in cluster.notes_until_all(Ready):
            ledger.add(seat, note)
        display.begin({seat: ledger.ready[seat] for seat in ranks})
        cluster.broadcast({seat.stage: note.port for seat, note in ledger.ready.items() if seat.rank == 0})
        for seat, note in cluster.notes_until_all(Finished, tick=display.tick):
            ledger.add(seat, note)
            is_image = isinstance(note, Entered) and note.link == "embedding"
            if seat.rank == 0 and (seat.pipeline.is_last or is_image):
                display.note(seat.stage, note)
    return ledger


def _seats(stage: Stage, tp: int, pp: int) -> list[Seat]:
    return [Seat(stage, rank, tp, Pipeline(index, pp)) for index in range(pp) for rank in range(tp)]


def _answer(
    model: Model, ledger: _Ledger, request: Request, text: str, reference: Reference
) -> report.Answer:
    decoded, computed = ledger.decoded[request.id], ledger.computed[request.id]
    return report.Answer(
        prompt=text,
        prompt_tokens=request.prompt_tokens,
        text=model.detokenize(decoded[0].tokens),
        tokens=list(decoded[0].tokens),
        reference_text=model.detokenize(reference.tokens),
        reference_tokens=reference.tokens,
        first_logprob=decoded[0].first_token.logprob,
        logprob_error=report.logprob_error(list(decoded.values()), reference),
        prefill_ms=computed.duration_s * 1e3,
        handover_ms=(ledger.arrived[request.id].time_s - computed.time_s) * 1e3,
        match=report.matches(list(decoded.values()), reference),
    )


def _report(job: Job, ledger: _Ledger, answers: list[report.Answer]) -> report.Report:
    decoders = ledger.totals("decode")
    transport = decoders[0].transport
    if transport is None:
        raise StageFailed("decode lost its link to prefill before it could name the transport")
    return report.Report(
        match=all(answer.match for answer in answers),
        model=job.model.name,
        device=job.options.device,
        transport=transport.name,
        path=transport.path,
        why=transport.why,
        layerwise=job.options.layerwise,
        bytes_moved=sum(rank.bytes_received for rank in decoders),
        embedding_bytes_moved=sum(rank.bytes_received for rank in ledger.totals("prefill")),
        prefill_heads=ledger.heads("prefill"),
        decode_heads=ledger.heads("decode"),
        prefill_layers=ledger.layers("prefill"),
        decode_layers=ledger.layers("decode"),
        decode_tokens_run=decoders[0].tokens_run,
        requests=answers,
    )
