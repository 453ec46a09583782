"""Each engine behind one greedy `generate(prompts, count)` on token ids, in float32.

Run as `engines.py ENGINE MODEL THREADS`, it answers each JSON request on standard input with one line.
"""

import json
import os
import sys
import time
from collections.abc import Callable

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], Prompts]


def launch(model: str, _threads: int) -> Generate:
    import launcher

    loaded = launcher.load(model, devices="cpu")
    return lambda prompts, count: [
        each.tokens for each in loaded.generate(prompts, max_new_tokens=count, temperature=0, ignore_eos=True)
    ]


def transformers(model: str, threads: int) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    loaded.generation_config.eos_token_id = None

    def generate(prompts: Prompts, count: int) -> Prompts:
        ids = torch.tensor(prompts)
        with torch.inference_mode():
            made = loaded.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return made[:, ids.shape[1] :].tolist()

    return generate


def ctranslate2(model: str, threads: int) -> Generate:
    sys.modules["transformers"] = sys.modules["torch"] = None  # its converters would import them, at its cost
    import ctranslate2

    loaded = ctranslate2.Generator(model, compute_type="float32", intra_threads=threads)
    with open(f"{model}/vocabulary.json", encoding="utf-8") as file:
        words = json.load(file)

    def generate(prompts: Prompts, count: int) -> Prompts:
        spelt = [[words[token] for token in prompt] for prompt in prompts]
        made = loaded.generate_batch(spelt, max_length=count, end_token=[], include_prompt_in_result=False)
        return [each.sequences_ids[0] for each in made]

    return generate


def openvino(model: str, threads: int) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai

    settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    loaded = openvino_genai.LLMPipeline(model, "CPU", INFERENCE_NUM_THREADS=threads, **settings)

    def generate(prompts: Prompts, count: int) -> Prompts:
        ids = np.array(prompts, np.int64)
        inputs = openvino_genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        return loaded.generate(inputs, max_new_tokens=count, ignore_eos=True, do_sample=False).tokens

    return generate


def llama_cpp(model: str, threads: int) -> Generate:
    """With its default float16 cache, which is in its favour."""
    import llama_cpp as llama
    import numpy as np

    llama.llama_backend_init()
    loaded = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
    batch, contexts = llama.llama_batch_init(2048, 0, 1), {}

    def step(context: object, runs: Prompts, start: int) -> list[int]:
        row, last_rows = 0, []
        for sequence, run in enumerate(runs):
            for offset, token in enumerate(run):
                batch.token[row], batch.pos[row], batch.logits[row] = token, start + offset, offset == len(run) - 1
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        return [
            int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, at), (size,)).argmax()) for at in last_rows
        ]

    def generate(prompts: Prompts, count: int) -> Prompts:
        shape = len(prompts), len(prompts[0]) + count
        if shape not in contexts:
            options = llama.llama_context_default_params()
            options.n_seq_max, options.n_ctx = shape[0], shape[0] * -(-shape[1] // 256) * 256
            options.n_threads = options.n_threads_batch = threads
            contexts[shape] = llama.llama_init_from_model(loaded, options)
        llama.llama_memory_clear(llama.llama_get_memory(contexts[shape]), False)
        steps = [step(contexts[shape], prompts, 0)]
        while len(steps) < count:
            steps.append(step(contexts[shape], [[token] for token in steps[-1]], len(prompts[0]) + len(steps) - 1))
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    return generate


def peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def serve(engine: str, model: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print
    generate = globals()[engine](model, int(threads))
    for line in sys.stdin:
        prompts, count = json.loads(line)
        started = time.perf_counter()
        tokens = generate(prompts, count)
        answer = {"seconds": time.perf_counter() - started, "tokens": tokens, "peak_bytes": peak_bytes()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
