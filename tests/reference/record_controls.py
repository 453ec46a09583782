"""Writes controls.json: the tokens that transformers gives for GPT-2 under each control, greedy or with beams.

It needs torch and transformers.
"""

import json
from pathlib import Path

import torch
import transformers

END = 50256
NEW_TOKENS = 24
LOOP = "The cat sat on the mat. The cat sat on the"
STORY = "The lighthouse keeper said"
ENDING = "Thank you for reading.\n\nAll rights reserved."
LONG = " ".join(f"On day {day} the cooper brought {3 * day + 2} crates of salt to the harbour." for day in range(1, 5))
CASES = [
    (LOOP, {}),
    (LOOP, {"presence_penalty": 1.5}),
    (LOOP, {"frequency_penalty": 0.9}),
    (LOOP, {"no_repeat_ngram": 1}),
    (LOOP, {"no_repeat_ngram": 3}),
    (LOOP, {"ban": [" the mat", " cat sat", "\n"]}),
    (LOOP, {"logit_bias": {3290: 6.0, 13: -4.0}, "repetition_penalty": 1.2}),
    (LOOP, {"stop_token": [2603]}),
    (ENDING, {}),
    (ENDING, {"min_new_tokens": 12}),
    (ENDING, {"min_length": 20}),
    (STORY, {"beams": 4}),
    (LONG, {"beams": 4, "samples": 2, "no_repeat_ngram": 3}),  # its beams cross into a second page
    (STORY, {"beams": 3, "repetition_penalty": 1.3, "ban": [" he had"], "logit_bias": {262: -2.0}}),
    (ENDING, {"beams": 4, "samples": 4}),
    (ENDING, {"beams": 4, "samples": 4, "length_penalty": 0.0}),
    (STORY, {"beams": 4, "samples": 4, "stop_token": [13], "length_penalty": 2.0}),
    (STORY, {"beams": 4, "samples": 4, "stop_token": [13], "length_penalty": 2.0, "early_stopping": True}),
    (STORY, {"beams": 4, "samples": 4, "stop_token": [13], "length_penalty": 2.0, "early_stopping": "never"}),
    (ENDING, {"beams": 4, "min_new_tokens": 10, "early_stopping": True}),
]
RENAMED = {"no_repeat_ngram": "no_repeat_ngram_size", "beams": "num_beams", "samples": "num_return_sequences"}


class OpenAIPenalties(transformers.LogitsProcessor):
    """The formula of OpenAI's API, which transformers lacks."""

    def __init__(self, start, presence, frequency):
        self.start, self.presence, self.frequency = start, presence, frequency

    def __call__(self, tokens, scores):
        counts = torch.zeros_like(scores).scatter_add(1, tokens[:, self.start :], torch.ones(tokens.shape))
        return scores - counts * self.frequency - (counts > 0) * self.presence


def record(model, tokenizer, prompt, options):
    tokens = tokenizer(prompt).input_ids
    theirs = {RENAMED.get(name, name): value for name, value in options.items()}
    ends = [END, *theirs.pop("stop_token", [])]
    penalties = OpenAIPenalties(len(tokens), theirs.pop("presence_penalty", 0), theirs.pop("frequency_penalty", 0))
    if "ban" in theirs:
        theirs["bad_words_ids"] = tokenizer(theirs.pop("ban")).input_ids
    if "logit_bias" in theirs:
        theirs["sequence_bias"] = [[[token], bias] for token, bias in theirs.pop("logit_bias").items()]
    rows = model.generate(
        torch.tensor([tokens]), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=ends, pad_token_id=END,
        logits_processor=[penalties], **theirs,
    )  # fmt: skip
    completions = []
    for row in rows[:, len(tokens) :].tolist():
        completions.append(row[: next((index for index, token in enumerate(row) if token in ends), None)])
    return {"prompt": prompt, "options": options | {"max_new_tokens": NEW_TOKENS}, "completions": completions}


if __name__ == "__main__":
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32).eval()
    its_tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    cases = [record(gpt2, its_tokenizer, *case) for case in CASES]
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}, float32"
    Path(__file__).with_name("controls.json").write_text(json.dumps({"made_with": made_with, "cases": cases}) + "\n")
