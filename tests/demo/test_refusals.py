"""What the demo cannot do, it refuses in one line before it starts a process."""

import io
import sys

import pytest
import torch
from PIL import Image

from pdfsm.cli import main
from pdfsm.demo.inputs import open_image


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        try:
            status = main(["demo", *arguments])
        except SystemExit as stop:
            status = stop.code
        output, errors = capsys.readouterr()
        assert (status, output, errors.count("\n")) == (2, "", 1), errors
        return errors

    return run


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--prefill-tp=5", "choose from 1, 2, 3, 4, 6, 12"),
        ("--decode-tp=0", "from 1 to 16"),
        ("--max-new-tokens=many", "not 'many'"),
        ("--transport=pigeon", "mooncake"),
        ("--prompt= ", "empty"),
        ("--prompt=\udcff", "UTF-8"),
        pytest.param("--prompt=" + "x" * 9000, "9000 tokens", id="long prompt"),
    ],
)
def test_bad_option(refusal, argument, cause):
    assert cause in refusal("--model=tiny", argument)


def test_cuda_without_a_gpu(refusal, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a GPU" in refusal("--model=tiny", "--device=cuda")


def test_a_chosen_model_is_never_replaced(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    errors = refusal("--model=HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "[demo] extra" in errors
    assert "--model tiny" in errors


def cut_off_png():
    file = io.BytesIO()
    Image.radial_gradient("L").save(file, "PNG")
    return file.getvalue()[:500]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "no known format"),
        (b"words", "no known format"),
        (cut_off_png(), "truncated"),
    ],
    ids=["missing", "empty", "text", "cut off"],
)
def test_unreadable_image(refusal, tmp_path, content, cause):
    path = tmp_path / "picture.png"
    if content is not None:
        path.write_bytes(content)
    errors = refusal(f"--image={path}")
    assert str(path) in errors
    assert cause in errors


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: the camera was turned by a quarter.
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png", exif=exif)
    picture = open_image(str(tmp_path / "clear.png"))
    assert (picture.size, picture.getpixel((0, 0))) == ((2, 4), (255, 255, 255))
