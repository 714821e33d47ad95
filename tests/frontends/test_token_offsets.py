"""The bytes and offsets that a reply gives for each token."""

from support import build, save
from vocabularies import sentencepiece


def test_a_sentencepiece_token_has_its_true_bytes_and_offsets(app_of, tmp_path):
    tokenizer = sentencepiece()
    tokenizer.chat_template = "{{ messages[0].content }}"
    asked = {"logit_bias": {tokenizer.convert_tokens_to_ids("▁▁"): 100}, "max_tokens": 3}
    with app_of(save(tmp_path, build(vocab_size=300), tokenizer)) as app:
        [chat] = app.reply({"messages": [{"role": "user", "content": "a"}], "logprobs": True} | asked)["choices"]
        [echo] = app.reply({"prompt": "a潮 b", "echo": True, "logprobs": 0} | asked)["choices"]
        chunks = app.reply({"prompt": "a", "logprobs": 0, "stream": True, "stop": "     !"} | asked)
    assert [(one["token"], one["bytes"]) for one in chat["logprobs"]["content"]] == [("  ", [32, 32])] * 3
    assert echo["text"] == "a潮 b" + " " * 6
    assert echo["logprobs"]["tokens"] == ["<s>", " a", "\\xe6", "\\xbd", "\\xae", " b", "  ", "  ", "  "]
    assert echo["logprobs"]["text_offset"] == [0, 0, 1, 1, 1, 2, 4, 6, 8]
    assert [offset for chunk in chunks for offset in chunk["choices"][0]["logprobs"]["text_offset"]] == [0, 2, 4]
