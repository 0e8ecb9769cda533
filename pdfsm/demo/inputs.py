"""Opens the model and the image that the user named."""

from __future__ import annotations

import importlib.util
import os
import warnings
from typing import TYPE_CHECKING

from pdfsm.demo.errors import BadRequest, ModelUnavailable

if TYPE_CHECKING:
    from PIL.Image import Image

    from pdfsm.demo.model import Model

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_INSTALL = "install pdfsm with its [demo] extra"


def open_model(name: str, *, vision: bool) -> Model:
    if name == "tiny" and not vision:
        from pdfsm.demo.tiny import TinyModel

        return TinyModel()
    if importlib.util.find_spec("transformers") is None:
        if vision:
            raise BadRequest(f"--image needs transformers: {_INSTALL}")
        raise ModelUnavailable(f"{name} needs transformers: {_INSTALL}")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive the fork.
    from pdfsm.demo import pretrained

    if name == "tiny":
        return pretrained.TinyVisionModel()
    return pretrained.VisionModel(name) if vision else pretrained.TextModel(name)


def open_image(path: str) -> Image:
    """The picture upright and in RGB, with white behind what is transparent."""
    if importlib.util.find_spec("PIL") is None:
        raise BadRequest(f"--image needs pillow: {_INSTALL}")
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as file:
                picture = ImageOps.exif_transpose(file).convert("RGBA")
    except UnidentifiedImageError:
        raise BadRequest(
            f"cannot read the image {path}: it is in no known format, such as PNG or JPEG"
        ) from None
    except (
        OSError,
        ValueError,
        SyntaxError,
        Image.DecompressionBombError,
        Image.DecompressionBombWarning,
    ) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise BadRequest(f"cannot read the image {path}: {cause}") from None
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
