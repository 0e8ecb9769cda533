"""TokenSpeed's encoder, prefill and decode, with a real vision tower: `tools/run tokenspeed`."""

import pytest
import torch

from tests.hosts.tokenspeed.pairs import SETTINGS, eventually, failure, new_room, parallel, prompt, started
from tests.hosts.tokenspeed.test_servers import STATE_PAGES, await_request, stop
from tools.tokenspeed import models

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]
GRID, ROWS = [1, 4, 4], 4


class Image:
    def __init__(self, encoder, offset):
        self.room = new_room()
        self.pixels = torch.randn(
            16, models.PIXELS_PER_PATCH, generator=torch.Generator().manual_seed(self.room)
        )
        self._encoder, self._item = encoder, {"grid": GRID, "offset": offset, "seed": self.room}

    def encode(self):
        self._encoder.call("encode", image=self._item | {"pixels": self.pixels.tolist()}, room=self.room)

    def without_pixels(self):
        place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self._encoder.bootstrap_port}
        return self._item | {"encoder": place | {"bootstrap_room": self.room}}


def request(encoder, count=1):
    """The prompt, its images, and the fields that name them."""
    tokens, images = [], []
    for _ in range(count):
        tokens += [*prompt(3), models.IMAGE_START]
        images.append(Image(encoder, len(tokens)))
        tokens += [*[models.IMAGE_TOKEN] * ROWS, models.IMAGE_END]
    return tokens + prompt(3), images, {"images": [each.without_pixels() for each in images]}


def inputs_of(images):
    return lambda tokens: {
        "pixel_values": torch.cat([each.pixels for each in images]),
        "image_grid_thw": torch.tensor([GRID] * len(images)),
        "mm_token_type_ids": (torch.tensor([tokens]) == models.IMAGE_TOKEN).int(),
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("vision"), "qwen3_5")


@pytest.fixture(scope="module")
def encoder(launcher, model):
    with launcher.start(model, "encode", SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def pair(launcher, model, encoder):
    with started(launcher, model, parallel(tp=2), **STATE_PAGES) as pair:
        for side in encoder, *pair.sides:
            side.call("metrics")
        yield pair


def test_two_images_and_then_one_from_the_encoder_s_cache(pair, encoder):
    tokens, images, fields = request(encoder, 2)
    for _ in range(2):
        answers = pair.ask(tokens, **fields)
        for image in images:
            image.encode()
        pair.assert_served(answers, tokens, inputs=inputs_of(images))
        for image in images:
            image.room = new_room()
        fields = {"images": [each.without_pixels() for each in images]}


def test_a_tower_s_failure_reaches_decode_with_its_cause(pair, encoder):
    tokens, [image], fields = request(encoder)
    answers, image.pixels = pair.ask(tokens, **fields), image.pixels[:5]
    image.encode()
    assert failure(answers[0]) and "the vision tower failed" in failure(answers[1])
    pair.await_idle()


def test_a_cancel_while_embeddings_are_awaited_reaches_decode(pair, encoder):
    tokens, _, fields = request(encoder)
    answers = pair.ask(tokens, room := new_room(), **fields)
    await_request(pair.prefill)
    pair.prefill.call("abort", rid=str(room))
    assert "cancelled" in failure(answers[1])
    pair.await_idle()


def test_an_encoder_with_other_weights_is_refused(pair, launcher, tmp_path):
    with launcher.start(models.save(tmp_path, "qwen3_5", seed=1), "encode", SETTINGS) as other:
        tokens, [image], fields = request(other)
        image.encode()
        assert "the models differ in weights" in failure(pair.ask(tokens, **fields)[1])


def test_a_stopping_encoder_sends_what_it_holds(pair, encoder):
    tokens, [image], fields = request(encoder)
    (seen := encoder.folder / "submitted").unlink(missing_ok=True)
    image.encode()
    eventually(seen.exists, "the encoder has the image")
    stopped = stop(encoder)
    eventually(lambda: "pdfsm drains 1 " in encoder.log(), "it drains")
    pair.assert_served(pair.ask(tokens, **fields), tokens, inputs=inputs_of([image]))
    stopped()
