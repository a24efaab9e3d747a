"""Content that an API takes. One block that it refuses stays in the history, and fails every later request.

The modules of the three APIs, with this one, change the history in these ways:

- Arguments that are broken, blank or not an object become ``{}``. The call's answer says what was wrong.
- A result with no text, and an Anthropic reply with no content, become ``(no output)``.
- Blank text blocks, fields that only a reply may have, and reasoning that led to nothing are left out.
- An image that is empty, mislabelled, too large, or not GIF, JPEG, PNG or WebP becomes a line of text that says why.
  For Anthropic, so does one in an error result, or in a result for its own code execution.
- While Anthropic's code execution or a server tool waits for the results, contexts become part of the last result that
  the model itself asked for. If there is none, they are only in ``turn.batch.contexts``.
- For OpenAI, a text of over 10,485,760 characters is cut to its beginning and a note.
- A lone surrogate becomes U+FFFD.
"""

import base64
import io
import re
from collections.abc import Sequence

import attrs
import imagesize  # type: ignore[import-untyped]

from .. import ContentBlock, ImageBlock, TextBlock

NO_OUTPUT = "(no output)"

_MIB = 2**20
_MAX_OPENAI_TEXT = 10 * _MIB
_SIGNATURES = {
    "image/gif": rb"GIF8[79]a",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/webp": rb"RIFF....WEBP",
}


@attrs.define
class ContentFilter:
    """Checks the content of one turn. Sizes are of the base64 text, as the APIs measure them."""

    max_size: int
    max_side: int | None
    size_left: int
    images_left: int

    def showable(self, content: Sequence[ContentBlock], *, no_images: str | None = None) -> list[ContentBlock]:
        """Without blank text, and with a line in place of each image that would be refused.

        ``no_images`` is the reason why this place takes none.
        """
        shown: list[ContentBlock] = []
        for block in content:
            if isinstance(block, TextBlock):
                shown += [block] if block.text.strip() else []
                continue
            image = ImageBlock(block.media_type, "".join(block.data.split()))  # Some encoders wrap their lines.
            fault = no_images or self._fault(image)
            if fault:
                shown.append(TextBlock(f"[an image of type {image.media_type}, which cannot be shown: {fault}]"))
            else:
                shown.append(image)
                self.size_left -= len(image.data)
                self.images_left -= 1
        return shown

    def _fault(self, image: ImageBlock) -> str | None:
        if image.media_type not in _SIGNATURES:
            return "the API takes only GIF, JPEG, PNG and WebP"
        if not image.data:
            return "it is empty"
        if len(image.data) > self.max_size:
            return f"it is too large, at {len(image.data):,} bytes in base64, and the limit is {self.max_size:,}"
        if len(image.data) > self.size_left or not self.images_left:
            return "the images before it fill the request"
        try:
            data = base64.b64decode(image.data, validate=True)
        except ValueError:
            return "its data is not base64"
        found = next((name for name, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)
        if found != image.media_type:
            return f"its data is {found or 'not of that type'}"
        width, height = imagesize.get(io.BytesIO(data))
        if self.max_side is not None and max(width, height) > self.max_side:
            return f"it is {width} by {height} pixels, and the limit is {self.max_side} a side"
        return None


def anthropic_filter() -> ContentFilter:
    """The limits are the lowest among the clouds that serve the API. A request may have 32 MB in all."""
    return ContentFilter(max_size=5 * _MIB, max_side=8000, size_left=24 * _MIB, images_left=100)


def openai_filter() -> ContentFilter:
    """An image's URL may have 20 MiB, its prefix included. A request may have 50 MB in all."""
    return ContentFilter(max_size=20 * _MIB - 32, max_side=None, size_left=40 * _MIB, images_left=500)


def openai_text(text: str) -> str:
    if len(text) <= _MAX_OPENAI_TEXT:
        return text or NO_OUTPUT
    note = f"\n[cut here: the text has {len(text):,} characters, and the API takes {_MAX_OPENAI_TEXT:,}]"
    return text[: _MAX_OPENAI_TEXT - len(note)] + note


def data_url(image: ImageBlock) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def without_images(content: Sequence[ContentBlock], call_id: str) -> tuple[str, list[ContentBlock]]:
    """For Chat Completions, whose tool messages take only text: that text, and the blocks for a later message."""
    lines = [block.text if isinstance(block, TextBlock) else "[image, shown below]" for block in content]
    images = [block for block in content if isinstance(block, ImageBlock)]
    return openai_text("\n".join(lines)), [TextBlock(f"Images from tool call {call_id}:"), *images] if images else []
