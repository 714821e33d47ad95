"""What the operator has chosen for every request."""

from typing import Any

from forerun.core.errors import setting_error
from forerun.frontends.server.bodies.conversation import _NOT_FOR_TEMPLATES, Conversation
from forerun.frontends.server.bodies.generation import Body, _StreamOptions
from forerun.frontends.server.options import ServerOptions


def check_defaults(options: ServerOptions) -> None:
    for key in options.default_chat_template_kwargs.keys() & _NOT_FOR_TEMPLATES:
        raise setting_error("default_chat_template_kwargs", f"{key!r} cannot be passed to a template; drop it")


def with_defaults(body: Any, options: ServerOptions) -> Any:
    changes: dict[str, Any] = {}
    if options.default_chat_template_kwargs and isinstance(body, Conversation):
        changes["chat_template_kwargs"] = options.default_chat_template_kwargs | body.template_options()
    if isinstance(body, Body):
        if options.return_tokens_as_token_ids and "return_tokens_as_token_ids" not in body.model_fields_set:
            changes["return_tokens_as_token_ids"] = True
        if options.enable_force_include_usage and body.stream:
            changes["stream_options"] = _StreamOptions(include_usage=True, continuous_usage_stats=True)
    return body.model_copy(update=changes) if changes else body
