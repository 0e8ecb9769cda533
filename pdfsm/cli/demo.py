"""Move a real model's KV cache from prefill to decode, and check the tokens.

Starts a process for each rank on this machine, shows each request's states as they change, and compares
the answers with ordinary single-process generation. Exits with 1 if they differ.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pdfsm.cli import UsageError
from pdfsm.demo import inputs
from pdfsm.demo.errors import BadRequest, ModelUnavailable, StageFailed

if TYPE_CHECKING:
    from pdfsm.demo.model import Model
    from pdfsm.demo.report import Report

_PROMPTS = ("Why is the sky blue? Answer in one sentence.", "What is the capital of France?")
_IMAGE_PROMPTS = ("Describe this picture in one sentence.",)
_MAX_PROMPTS = 256
_MAX_RANKS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", action="append", type=_prompt, metavar="TEXT", help="a request; repeat it for several")
    add(
        "--model",
        metavar="NAME",
        help=f"a hub name, a folder, or 'tiny', which is built in (default: {inputs.TEXT_MODEL}, "
        f"or {inputs.VISION_MODEL} with --image)",
    )
    add("--image", metavar="FILE", help="ask about this picture, with the vision tower in a third process")
    add("--transport", choices=("auto", "local", "tcp", "mooncake"), default="auto", help="default: auto")
    add(
        "--device", choices=("cpu", "cuda"), default="cpu", help="where models and caches live (default: cpu)"
    )
    add("--prefill-tp", type=_count(_MAX_RANKS), default=1, metavar="N", help="prefill ranks (default: 1)")
    add("--decode-tp", type=_count(_MAX_RANKS), default=1, metavar="N", help="decode ranks (default: 1)")
    for side in ("prefill", "decode"):
        add(
            f"--{side}-pp",
            type=_count(_MAX_RANKS),
            default=1,
            metavar="N",
            help=f"{side} pipeline stages (default: 1)",
        )
    add("--layerwise", action="store_true", help="send each layer while the later ones are computed")
    add("--max-new-tokens", type=_count(4096), default=40, metavar="N", help="per request (default: 40)")
    add("--zero-kv", action="store_true", help="wipe the received cache, to see the check fail")
    add("--json", action="store_true", help="print one JSON object instead")


def run(args: argparse.Namespace) -> int:
    if args.prompt and len(args.prompt) > _MAX_PROMPTS:
        raise UsageError(f"{len(args.prompt)} prompts exceed the limit of {_MAX_PROMPTS}")
    try:
        report = _run(args)
    except BadRequest as error:
        raise UsageError(str(error)) from error
    except StageFailed as error:
        print(f"pdfsm demo: {error}", file=sys.stderr)
        return 1
    if args.json:
        import msgspec

        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
    return 0 if report.match else 1


def _run(args: argparse.Namespace) -> Report:
    image = None if args.image is None else inputs.open_image(args.image)
    if sys.stderr.isatty() and not args.json:
        print("loading torch and the model...", file=sys.stderr)
    with _instant_ctrl_c():
        from pdfsm.demo import display, messages, router

        model = _open_model(args.model, vision=image is not None)
    options = messages.Options(
        transport=args.transport,
        device=args.device,
        prefill_tp=args.prefill_tp,
        decode_tp=args.decode_tp,
        prefill_pp=args.prefill_pp,
        decode_pp=args.decode_pp,
        layerwise=args.layerwise,
        max_new_tokens=args.max_new_tokens,
        zero_kv=args.zero_kv,
    )
    screen = display.Display(None if args.json else sys.stdout)
    prompts = args.prompt or (_PROMPTS if image is None else _IMAGE_PROMPTS)
    try:
        report = router.run(model, options, prompts, image, screen)
    finally:
        screen.status("")
    screen.verdict(report)
    return report


def _open_model(name: str | None, *, vision: bool) -> Model:
    """Only a model that the user did not choose is replaced."""
    try:
        return inputs.open_model(
            name or (inputs.VISION_MODEL if vision else inputs.TEXT_MODEL), vision=vision
        )
    except ModelUnavailable as error:
        if name:
            raise BadRequest(f"{error}. '--model tiny' is built in") from error
        print(f"pdfsm demo: {error}. Going on with the built-in '--model tiny'.", file=sys.stderr)
        return inputs.open_model("tiny", vision=vision)


@contextlib.contextmanager
def _instant_ctrl_c() -> Iterator[None]:
    """While there is nothing to clean up. Imports can turn a `KeyboardInterrupt` into any other error."""
    previous = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _prompt(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8") from None
    return text


def _count(limit: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= limit):
            raise argparse.ArgumentTypeError(f"expected a number from 1 to {limit}, not {text!r}")
        return int(text)

    return count
