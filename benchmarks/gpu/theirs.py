"""Their side of the GPU run: transformers decoding one prompt in bfloat16, eager and compiled."""

import json
import sys

import torch

from benchmarks.common.random_models import shape_of, transformers_model
from benchmarks.gpu.ours import WORKLOADS, seconds_of

name = sys.argv[1]
rehearse = "--rehearse" in sys.argv
spec = shape_of(name, small=rehearse)
model = transformers_model(spec, "bfloat16", "cpu" if rehearse else "cuda")
work = WORKLOADS[0].within(spec.context)
# On a card, a static cache makes `generate` compile its step, with CUDA graphs.
for label, options in {"plain": {}, "compiled": {"cache_implementation": "static"}}.items():

    def generate(options: dict[str, str] = options) -> None:
        ids = torch.randint(spec.vocab_size, (1, work.prompt_tokens), device=model.device)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=work.new_tokens, **options).tolist()

    generate()  # CUDA graphs are recorded on the second run
    print(
        json.dumps({"transformers": label, "model": name, "tokens/s": work.new_tokens / seconds_of(generate, 2)}),
        flush=True,
    )
