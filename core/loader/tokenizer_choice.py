"""Chooses the target's tokenizer and chat template, as the settings say."""

import copy
import os
from pathlib import Path
from typing import Any

from forerun.core.config.settings import Settings
from forerun.core.config.user_files import parse_json_file, read_text
from forerun.core.errors import ConfigError, ModelError, describe, setting_error, under
from forerun.core.loader.checkpoint import Checkpoint, open_gguf
from forerun.core.loader.files import Files
from forerun.core.loader.gguf import choice
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.loader.tokenizer_files import load_tokenizer

_NO_TOKENIZER = "holds no tokenizer; give a folder with a tokenizer.json"
_MOST_TEMPLATE_BYTES = 16 << 20  # it may be within a tokenizer_config.json


def _template_in(path: Path) -> str:
    text = read_text(path, "chat template", _MOST_TEMPLATE_BYTES)
    if path.suffix.lower() != ".json":
        return text
    table = parse_json_file(text, f"chat template {path}")
    if not isinstance(template := table.get("chat_template") if isinstance(table, dict) else None, str):
        raise ConfigError(f"{path} has no text under the key 'chat_template'; give a Jinja file")
    return template


def _chat_template(given: str) -> str:
    """Return the template's text. Text with no Jinja tag would leave out every message, so it is taken for a path."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    def has_tags(text: str) -> bool:
        return "{{" in text or "{%" in text

    with under("chat_template"):
        template = given if has_tags(given) and not os.path.isfile(given) else _template_in(Path(given))
    if not has_tags(template):
        raise setting_error("chat_template", f"{given} has no Jinja tag, so it shows no message; check the file")
    try:
        _compile_jinja_template(template)
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno} is not valid Jinja ({describe(error)}); correct it"
        raise setting_error("chat_template", problem) from None
    return template


def _pretrained(checkpoint: Checkpoint, settings: Settings) -> Any:
    source, revision = settings.tokenizer, settings.tokenizer_revision
    if hasattr(source, "all_special_ids"):
        if revision is not None:
            raise setting_error("tokenizer_revision", "a tokenizer in memory has no revisions; drop it")
        return source
    if source is None and revision is None:
        return checkpoint.tokenizer()
    name = checkpoint.name if source is None else source
    if revision is None and name == checkpoint.name:
        revision = settings.revision
    markers = ("tokenizer_config.json", "tokenizer.json", "config.json")
    found = choice.open_files(Files, name, revision, *markers, key="tokenizer_revision")
    if isinstance(found, Files):
        if (tokenizer := load_tokenizer(found)) is not None:
            return tokenizer
        if (within := choice.among(found, revision)) is None:
            raise found.missing(_NO_TOKENIZER)
        found = within
    if (tokenizer := open_gguf(found).tokenizer()) is None:
        raise ModelError(f"{found.name!r} {_NO_TOKENIZER}")
    return tokenizer


def choose_tokenizer(checkpoint: Checkpoint, settings: Settings) -> Tokenizer | None:
    pretrained = None if settings.skip_tokenizer_init else _pretrained(checkpoint, settings)
    if settings.chat_template is not None:
        if pretrained is None:
            way_out = "drop it, or skip_tokenizer_init" if settings.skip_tokenizer_init else "set `tokenizer` too"
            raise setting_error("chat_template", f"it needs a tokenizer, and none is loaded; {way_out}")
        pretrained = copy.copy(pretrained)  # it may be the user's own
        pretrained.chat_template = _chat_template(str(settings.chat_template))
    return None if pretrained is None else Tokenizer(pretrained)
