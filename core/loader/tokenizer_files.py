"""Loads a checkpoint's tokenizer, just as transformers would from the same Hub name or folder."""

from typing import Any

from forerun.core.errors import ModelError, describe, logger
from forerun.core.loader.files import Files
from forerun.core.loader.hub import DownloadError

_OTHER_VOCABULARY_FILES = (
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
)
_WAY_OUT = "set `tokenizer` to one with a tokenizer.json, or skip_tokenizer_init to work on ids"


def _needs_no_vocabulary(settings: dict[str, Any]) -> bool:
    """Whether this is a tokenizer of plain bytes, such as ByT5's."""
    import transformers

    kind = getattr(transformers, str(settings.get("tokenizer_class")), None)
    return getattr(kind, "vocab_files_names", None) == {}


def _fetch_if_possible(files: Files, *filenames: str) -> bool:
    """Fetch files that most tokenizers can do without, and that a cache may therefore lack."""
    try:
        return bool(files.fetch(*filenames))
    except DownloadError as error:
        logger.warning("the tokenizer may differ from the published one: %s", error)
        return False


def _model_config(files: Files) -> Any:
    """transformers chooses a tokenizer's class by the model's type too, and for a few models by their Hub name."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    table = files.config_json() if _fetch_if_possible(files, "config.json") else {}
    config = files.transformers_config() if table.get("model_type") in CONFIG_MAPPING else PreTrainedConfig()
    config.name_or_path = files.name
    return config


def _processor_template(files: Files) -> str | None:
    """A model that also reads images may keep its chat template with its processor."""
    names = (name for name in ("chat_template.json", "processor_config.json") if _fetch_if_possible(files, name))
    return next(filter(None, ((files.read_json(name) or {}).get("chat_template") for name in names)), None)


def _problem(files: Files, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from the checkpoint, which is never run"
    if not files.fetch("tokenizer.json") and any(files.folder.glob("*.model")):
        return "its .model file is damaged, or needs `pip install sentencepiece protobuf tiktoken`"
    return f"its files are damaged or incomplete ({describe(error):.200})"


def load_tokenizer(files: Files) -> Any:
    """Return transformers' tokenizer, or None if there is none."""
    from transformers import AutoTokenizer

    has_vocabulary = files.fetch("tokenizer.json") or files.fetch(*_OTHER_VOCABULARY_FILES)
    settings = files.read_json("tokenizer_config.json") or {}
    if not (has_vocabulary or _needs_no_vocabulary(settings)):
        return None  # transformers would make up an empty tokenizer from the config
    files.fetch("chat_template.jinja")
    _fetch_if_possible(files, *(name for name in files.names() if name.startswith("additional_chat_templates/")))
    if "added_tokens_decoder" not in settings:
        files.fetch("special_tokens_map.json", "added_tokens.json")  # transformers reads these only then
    config = _model_config(files)
    try:
        # Where mistral-common is installed, transformers would use its tokenizer, which gives no token's bytes.
        found = AutoTokenizer.from_pretrained(
            files.folder, config=config, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:
        problem = _problem(files, error)
        raise ModelError(f"cannot load the tokenizer of {files.name!r}: {problem}; {_WAY_OUT}") from error
    if not found.chat_template and config.sub_configs:
        found.chat_template = _processor_template(files)
    return found
