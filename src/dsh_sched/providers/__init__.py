"""Tool lists, calls and answers in the shapes of the OpenAI and Anthropic APIs. No SDK is imported."""

from . import anthropic, openai_chat, openai_responses
from ._turn import BrokenStreamError, Turn

__all__ = ["BrokenStreamError", "Turn", "anthropic", "openai_chat", "openai_responses"]
