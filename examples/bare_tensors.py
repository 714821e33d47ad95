"""Run the model yourself, and have forerun judge the draft.    python bare_tensors.py MODEL"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun

model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
tokens, guess = tokenizer.encode("One, two, three,"), tokenizer.encode(" four, five, nine", add_special_tokens=False)

with torch.no_grad():  # a row for the last token, and one for each drafted token
    logits = model(torch.tensor([tokens + guess])).logits[:, len(tokens) - 1 :]
params = forerun.SamplingParams(temperature=0, logprobs=0)
[kept] = forerun.verify(logits, forerun.Draft.from_lists([guess]), params)
print(f"{len(kept.path)} of {len(guess)} accepted:", repr(tokenizer.decode(kept.token_ids)), kept.logprobs)
