"""Speed up a loaded transformers model's generate().    python in_transformers.py MODEL"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun

model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
batch = tokenizer(["Once upon a time", "Tides are"], padding=True, padding_side="left", return_tensors="pt")
output = model.generate(**batch, max_new_tokens=24, custom_generate=forerun.custom_generate)
print(tokenizer.batch_decode(output, skip_special_tokens=True))
