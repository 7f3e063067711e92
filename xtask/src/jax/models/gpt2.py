"""Keras continues a prompt with distilgpt2. It prints the tokens."""

import json

import keras_hub
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"
LENGTH = 32

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
prompt = tokenizer.encode("The tide goes out twice a day, and").ids
model = keras_hub.models.GPT2CausalLM.from_preset(f"hf://{MODEL}", preprocessor=None)
model.compile(sampler="greedy")
inputs = {
    "token_ids": np.pad(prompt, (0, LENGTH - len(prompt)))[None],
    "padding_mask": np.arange(LENGTH)[None] < len(prompt),
}
print(json.dumps(model.generate(inputs, stop_token_ids=None)["token_ids"][0].tolist()))
