import os

import pytest

from support import build, byte_tokenizer, save


@pytest.fixture(autouse=True)
def no_settings_from_the_environment(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("FORERUN_")]:
        monkeypatch.delenv(variable)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """The folder of a tiny model with a byte tokenizer and a chat template."""
    return save(tmp_path_factory.mktemp("text_model"), build(vocab_size=257, eos_token_id=256), byte_tokenizer())
