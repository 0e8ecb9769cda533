import itertools

import attrs
import pytest
import torch

import pdfsm
from pdfsm import Buffer, KVCache
from pdfsm.engine import buffers
from pdfsm.layout import pairing, planner, stages
from tests.engine.peers import CONFIG, ending

HEADS, DIM, TOKENS = 2, 6, 21


def halves(page_size, is_fused, seed):
    """For each of two layers, K and V as [page, token, head, dim]."""
    pool = torch.rand(2, 8, HEADS, page_size, 2 * DIM, generator=torch.Generator().manual_seed(seed))
    layers = [each.transpose(1, 2).split(DIM, -1) for each in pool]
    return layers if is_fused else [[each.contiguous() for each in layer] for layer in layers]


def cache(layers, first=0, **options):
    numbered = enumerate(layers, first)
    return KVCache(each for at, layer in numbered for each in buffers.attention(at, *layer, HEADS, **options))


def layout(of):
    return of._describe(0, 1)[0]


@pytest.mark.parametrize(("sends_fused", "receives_fused"), [(True, True), (True, False), (False, True)])
def test_k_and_v_arrive_whether_or_not_they_alternate(path, sends_fused, receives_fused):
    source, destination, config = (
        halves(4, sends_fused, 0),
        halves(8, receives_fused, 1),
        attrs.evolve(CONFIG, **path),
    )
    sent, wanted = [5, 0, 7, 2, 3, 6], [7, 1, 4]
    expected = [[each.clone() for each in layer] for layer in destination]
    for ours, theirs in zip(itertools.chain(*source), itertools.chain(*expected), strict=True):
        for at in range(TOKENS):
            theirs[wanted[at // 8], at % 8] = ours[sent[at // 4], at % 4]
    with (
        pdfsm.KVSender(cache(source), config) as sender,
        pdfsm.KVReceiver(cache(destination), config) as receiver,
    ):
        sender.register("r", 1)
        sender.send("r", sent, TOKENS)
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
        receiver.receive("r", wanted, TOKENS)
        assert ending(receiver, sender.poll) == pdfsm.RemotePrefillDone("r")
    for got, layer in zip(destination, expected, strict=True):
        assert all(map(torch.equal, got, layer))


def test_between_two_caches_in_which_they_alternate_a_page_is_one_run():
    side = pairing.Ranked(layout(cache(halves(4, True, 0))), 0, 1)
    assert planner.mean_run_bytes(pairing.mappings(side, side)) == HEADS * 4 * 2 * DIM * 4


def test_another_order_of_rotary_dimensions_is_refused_by_name():
    plain, interleaved = (layout(cache(halves(4, False, 0), is_interleaved=each)) for each in (False, True))
    assert pairing.mismatch(interleaved, interleaved) is None
    assert "only the sender holds keys whose rotary pairs" in pairing.mismatch(interleaved, plain)
    assert "only the receiver holds keys whose rotary pairs" in pairing.mismatch(plain, interleaved, True)


def test_a_pipeline_stage_names_a_packing_and_not_its_first_layer():
    plain = layout(cache(halves(4, False, 0)))
    packed = layout(KVCache([Buffer("attn", torch.zeros(8, 4, 2, 6), packing="tiles")]))
    for side, held, other in ("sender", packed, plain), ("receiver", plain, packed):
        problem = stages.explained(stages.gap(side, [held], other))
        assert "only the sender holds tiles, in 'attn'" in problem and "first_layer" not in problem
    assert "first_layer" in stages.explained(
        stages.gap("sender", [layout(cache(halves(4, False, 0), 1))], plain)
    )


def test_the_rotary_order_is_read_from_the_model_that_an_engine_built():
    def attention(is_neox_style):
        block = torch.nn.ModuleDict({"rotary_emb": torch.nn.Identity(), "attn": torch.nn.Identity()})
        block.rotary_emb.is_neox_style = is_neox_style
        return block

    model = torch.nn.ModuleList([attention(True), attention(False)])
    assert set(buffers.beside_interleaved_rotary(model)) == set(model[1].children())
