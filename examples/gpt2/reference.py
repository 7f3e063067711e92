"""Writes reference.json: what the transformers library generates greedily from each prompt."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "distilbert/distilgpt2"
REVISION = "2290a62682d06624634c1f46a6ad5be0f47f38aa"
# Each prompt comes with the number of tokens to generate. The second prompt is longer than `BATCH`
# in src/model.rs, and the third reaches the end-of-text token.
PROMPTS = [
    ("The best thing about the sea is that", 16),
    (
        "Zoë kept a café in Reykjavík ☕ for 12 years.\nEach morning she'd count the boats, "
        "and each evening she wrote down which of them had",
        8,
    ),
    ("Follow us on Twitter and like us on", 16),
]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, revision=REVISION)
    cases = []
    for prompt, count in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = output.sequences[0].tolist()
        given = inputs.input_ids.shape[1]
        case = {
            "prompt": prompt,
            "count": count,
            "prompt_tokens": ids[:given],
            "tokens": ids[given:],
            "logits": [round(step.max().item(), 4) for step in output.logits],
            "text": tokenizer.decode(ids, skip_special_tokens=True),
        }
        fields = (f'"{key}": {json.dumps(value)}' for key, value in case.items())
        cases.append("    {\n      " + ",\n      ".join(fields) + "\n    }")
    source = f"transformers {transformers.__version__}, torch {torch.__version__}, {MODEL}"
    text = f'{{\n  "source": "{source}",\n  "cases": [\n' + ",\n".join(cases) + "\n  ]\n}\n"
    Path(__file__).with_suffix(".json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
