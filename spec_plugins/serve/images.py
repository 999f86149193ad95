"""Turn a chat's images, and its prompt with their placeholders, into a multimodal model's inputs."""

import base64
import copy
import io
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.image_utils import load_image

from spec_plugins.errors import describe
from spec_plugins.prompts.control_tokens import ControlTokens
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.task import Image

MAX_IMAGES = 64
MAX_PIXELS = 128_000_000  # of all of a request's images
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_READ_AT_EACH_STEP = {"cross_attention_mask", "image_attention_mask"}  # as in Mllama and Idefics


class ImageReader:
    def __init__(self, processor: Any, placeholders: frozenset[int]) -> None:
        self._processor = copy.copy(processor)
        self._processor.tokenizer = ControlTokens(processor.tokenizer).unmarking_twin()
        self._placeholders = placeholders

    def inputs(self, rendered: str, images: Sequence[Image]) -> tuple[list[int], dict[str, Tensor]]:
        """Return the prompt's tokens, and the model's other inputs."""
        if len(images) > MAX_IMAGES:
            raise ApiError(f"A request may have at most {MAX_IMAGES} images.", "messages")
        pictures = _decoded(images)
        try:
            inputs = self._processor(text=[rendered], images=[pictures], add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # a processor may raise anything
            raise ApiError(f"The model's processor refuses the images ({describe(error)}).", "messages") from error
        media = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        ids = media.pop("input_ids")[0].tolist()
        media.pop("attention_mask", None)
        if media.keys() & _READ_AT_EACH_STEP:
            raise ApiError("This server takes no images for a model that reads them by cross-attention.", "messages")
        if self._placeholders and self._placeholders.isdisjoint(ids):
            raise ApiError("The model's chat template has no place for an image in that message.", "messages")
        return ids, media


def _decoded(images: Sequence[Image]) -> list[Any]:
    """Return them upright and in RGB. Their sizes are checked before any pixel is read."""
    import PIL.Image  # a model that takes no images does not need it

    try:
        files = [PIL.Image.open(io.BytesIO(base64.b64decode(image.base64)), formats=_FORMATS) for image in images]
        if sum(file.width * file.height for file in files) > MAX_PIXELS:
            raise PIL.Image.DecompressionBombError
        return list(map(load_image, files))
    except PIL.Image.DecompressionBombError:
        raise ApiError(f"A request's images may have at most {MAX_PIXELS:,} pixels.", "messages") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ApiError(f"An image is damaged, or is none of {', '.join(_FORMATS)} in base64.", "messages") from error
