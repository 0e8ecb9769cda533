"""Answers under load and under faults. transformers scores every token that a pair has generated."""

import concurrent.futures
import contextlib
import random
import threading
import time

import torch

from tools.engines.gpu.cases import VOCABULARY
from tools.engines.process import until

_IDLE_PATIENCE_S = 45
_scoring = threading.Lock()


def draw(length):
    return [random.randrange(3, VOCABULARY) for _ in range(length)]


class Checks:
    """Each check returns what it saw, or raises. `longest` is the most tokens that a prompt may have."""

    def __init__(self, pair, reference, tolerance, longest):
        self.pair, self._reference, self._tolerance, self._longest = pair, reference, tolerance, longest

    def alone(self):
        """These also compile the engines' kernels. A decode that does so for long lets leases run out."""
        return self._serve([draw(self._longest // each) for each in (100, 2)], 12, 1)

    def load(self, requests=48):
        """More tokens than the caches hold, in chunks, with shared prefixes and equal prompts."""
        lengths = [max(2, self._longest // each) for each in (400, 20, 6, 2, 1)]
        prompts, shared = [draw(random.choice(lengths)) for _ in range(requests // 2)], draw(lengths[-2])
        prompts += [shared[: random.choice(lengths)] + draw(9) for _ in range(requests // 4)]
        prompts += [prompts[-1], *prompts[: requests // 4 - 1]]
        before = self.pair.loads() if self._is_ours else 0
        verdict = self._serve(prompts, 12, 12)
        if self._is_ours:
            until(lambda: self.pair.loads() - before >= requests, "decode has counted a load for each", 10)
        return verdict

    def cancels(self):
        """Clients hang up while queued, in mid-prefill, in transfer and in decode, beside some that stay."""

        def impatient(_):
            with contextlib.suppress(OSError, RuntimeError):
                tokens = self.pair.stream(draw(self._longest // 2), 50, random.uniform(0.01, 0.8))
                with contextlib.closing(tokens):
                    next(tokens)

        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            cancelling = pool.map(impatient, range(30))
            verdict = self._serve([draw(self._longest // 4) for _ in range(8)], 12, 2)
            list(cancelling)
        return f"{verdict}; {self._idle(*self.pair.servers)}"

    def preemption(self, cache_tokens):
        """Decode admits all, and their answers then outgrow its cache."""
        before, each = self.pair.preemptions(), cache_tokens // 24
        verdict = self._serve([draw(each // 2) for _ in range(24)], each * 3 // 4, 24)
        count = until(lambda: self.pair.preemptions() - before, "a preemption is counted", 10)
        return f"{verdict}; {count:.0f} preemptions"

    def death(self, victim, survivor):
        """Each client gets an error, or the right answer."""
        prompts, [one_s] = [draw(self._longest) for _ in range(6)], self.pair.times(draw(self._longest), 1)
        with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
            calls = [pool.submit(self.pair.answer, each, 4) for each in prompts]
            time.sleep(2 * one_s)
            victim.kill()
            killed_s = time.monotonic()
        served = [
            (each, call.result()) for each, call in zip(prompts, calls, strict=True) if not call.exception()
        ]
        waited_s = time.monotonic() - killed_s
        outcome = f"{len(prompts) - len(served)} of {len(prompts)} failed within {waited_s:.1f} s"
        if len(served) == len(prompts):
            raise RuntimeError("it was killed too late to fail any")
        others = f", and {self._judge(served)}" if served else ""
        return f"{outcome}{others}; the survivor is {self._idle(survivor)}"

    @property
    def _is_ours(self):
        return self.pair.name not in self.pair.PEERS

    def _serve(self, prompts, count, at_once):
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            answers = list(pool.map(lambda each: self.pair.answer(each, count), prompts))
        return self._judge(list(zip(prompts, answers, strict=True)))

    def _judge(self, served):
        worst = max(self._gap(*each) for each in served)
        control = self._gap(draw(len(served[0][0]) - 1) + served[0][0][-1:], served[0][1])
        verdict = (
            f"{len(served)} answers are within {worst:.3f} of transformers (another prompt's: {control:.2f})"
        )
        if not worst < self._tolerance:
            raise RuntimeError(f"WRONG: {verdict}")
        return verdict

    def _gap(self, prompt, answer):
        """The largest difference in logprob."""
        tokens, logprobs = zip(*answer, strict=True)
        with _scoring, torch.inference_mode():
            ids = torch.tensor([[*prompt, *tokens]], device=self._reference.device)
            masks = self._masks(len(prompt), len(prompt) + len(tokens) - 1)
            [logits] = self._reference(ids[:, :-1], masks, use_cache=False, logits_to_keep=len(tokens)).logits
            expected = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None]).flatten().cpu()
        return float((expected - torch.tensor(logprobs)).abs().max())

    def _masks(self, prompt_tokens, num_tokens):
        """SGLang's Triton kernel for decoding reads one token less of a window than the model has."""
        window = getattr(self._reference.config, "sliding_window", None)
        if self.pair.ENGINE != "sglang" or window is None:
            return None
        places = torch.arange(num_tokens, device=self._reference.device)
        back, reach = places[:, None] - places, window - (places[:, None] >= prompt_tokens).int()
        seen = {"full_attention": back >= 0, "sliding_attention": (back >= 0) & (back < reach)}
        return {kind: torch.where(each, 0, -torch.inf)[None, None] for kind, each in seen.items()}

    @staticmethod
    def _idle(*servers):
        started = time.monotonic()
        until(lambda: all(each.is_idle() for each in servers), "every page is back", _IDLE_PATIENCE_S)
        return f"idle after {time.monotonic() - started:.1f} s"
