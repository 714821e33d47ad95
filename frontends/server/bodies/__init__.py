"""The request bodies, in OpenAI's form with vLLM's and llama.cpp's additions, and in Anthropic's."""

from forerun.frontends.server.bodies.auxiliary import DetokenizeBody, HeadBody, TokenizeBody
from forerun.frontends.server.bodies.generation import ChatBody, CompletionBody

__all__ = ["ChatBody", "CompletionBody", "DetokenizeBody", "HeadBody", "TokenizeBody"]
