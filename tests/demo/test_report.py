import math

import pytest
import torch

from pdfsm import FirstToken
from pdfsm.demo.messages import Decoded
from pdfsm.demo.model import Reference
from pdfsm.demo.report import matches

REFERENCE = Reference([1, 2, 0], torch.tensor([-2.0, -0.25, -3.0]))


def rank(tokens=(1, 2, 0), logprob=-0.25, top=((1, -0.25), (0, -2.0))):
    return Decoded("#1", FirstToken(1, logprob=logprob, top_logprobs=top), tokens, last=True)


def test_rounding_is_tolerated():
    assert matches([rank(), rank(logprob=-0.25001)], REFERENCE)


@pytest.mark.parametrize(
    "wrong",
    [
        rank(tokens=(1, 2, 2)),
        rank(tokens=(1, 2)),
        rank(logprob=-0.26),
        rank(logprob=None),
        rank(logprob=math.nan),
        rank(top=()),
        rank(top=((1, -0.25), (2, -2.0))),
    ],
)
def test_one_wrong_rank_is_a_mismatch(wrong):
    assert not matches([rank(), wrong], REFERENCE)
