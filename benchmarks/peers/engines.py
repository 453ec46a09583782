"""Each engine behind one `generate(job)` on token ids.

Run with the arguments ENGINE MODEL THREADS PRECISION SPECULATES, it writes one line for each JSON job that it reads.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.peers.llama_state import lengthened

TEMPERATURE = 0.9
TOP_P = 0.9
BATCH = 16
DRAFT_TOKENS = 7  # for the peers' own lookup
COMPUTED_TOKENS = 8  # of a prompt that llama.cpp is only placed after

Prompts = list[list[int]]


@dataclass(frozen=True)
class Job:
    prompts: Prompts
    count: int
    sampled: bool = False
    end_tokens: list[int] | None = None


@dataclass(frozen=True)
class Setup:
    model: str
    threads: int
    precision: str  # float32, which is our `auto`, bfloat16, int8 or int4
    speculates: bool


Generate = Callable[[Job], Prompts]


def launch(setup: Setup) -> Generate:
    import launcher

    loaded = launcher.load(setup.model, devices="cpu", precision=setup.precision.replace("float32", "auto"))

    def generate(job: Job) -> Prompts:
        options = {"temperature": TEMPERATURE * job.sampled, "top_p": TOP_P, "no_speculation": not setup.speculates}
        options |= {"stop_token": job.end_tokens} if job.end_tokens else {"ignore_eos": True}
        return [each.tokens for each in loaded.generate(job.prompts, max_new_tokens=job.count, **options)]

    return generate


def transformers(setup: Setup) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(setup.threads)
    loaded = AutoModelForCausalLM.from_pretrained(setup.model, dtype=getattr(torch, setup.precision)).eval()
    loaded.generation_config.eos_token_id = None

    def generate_batch(prompts: Prompts, job: Job) -> Prompts:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        options = {"temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0} if job.sampled else {}
        options |= {"prompt_lookup_num_tokens": DRAFT_TOKENS} if setup.speculates else {}
        options |= {"eos_token_id": job.end_tokens, "pad_token_id": job.end_tokens[0]} if job.end_tokens else {}
        with torch.inference_mode():
            made = loaded.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=job.count,
                do_sample=job.sampled,
                **options,
            )
        return made[:, width : width + job.count].tolist()

    return lambda job: [
        tokens
        for start in range(0, len(job.prompts), BATCH)
        for tokens in generate_batch(job.prompts[start:][:BATCH], job)
    ]


def ctranslate2(setup: Setup) -> Generate:
    sys.modules["transformers"] = sys.modules["torch"] = None  # its converters would import them, at its cost
    import ctranslate2

    loaded = ctranslate2.Generator(setup.model, compute_type=setup.precision, intra_threads=setup.threads)
    with open(f"{setup.model}/vocabulary.json", encoding="utf-8") as file:
        words = json.load(file)

    def generate(job: Job) -> Prompts:
        spelt = [[words[token] for token in prompt] for prompt in job.prompts]
        options = (
            {"sampling_topk": 0, "sampling_topp": TOP_P, "sampling_temperature": TEMPERATURE} if job.sampled else {}
        )
        made = loaded.generate_batch(
            spelt, max_length=job.count, end_token=[], include_prompt_in_result=False, **options
        )
        return [each.sequences_ids[0] for each in made]

    return generate


def _openvino_settings(setup: Setup) -> dict[str, object]:
    """OpenVINO's settings. Below float32 it keeps its defaults, which may round the activations and the cache."""
    by_precision = {
        "float32": {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        },
        "bfloat16": {"INFERENCE_PRECISION_HINT": "bf16"},
        "int8": {},
    }
    return {"INFERENCE_NUM_THREADS": setup.threads} | by_precision[setup.precision]


def openvino(setup: Setup) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai

    lookup = {"prompt_lookup": True} if setup.speculates else {}
    loaded = openvino_genai.LLMPipeline(setup.model, "CPU", **_openvino_settings(setup), **lookup)

    def generate(job: Job) -> Prompts:
        ids = np.array(job.prompts, np.int64)
        inputs = openvino_genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        options = {"temperature": TEMPERATURE, "top_p": TOP_P} if job.sampled else {}
        options |= {"num_assistant_tokens": DRAFT_TOKENS, "max_ngram_size": 3} if setup.speculates else {}
        return loaded.generate(
            inputs, max_new_tokens=job.count, ignore_eos=True, do_sample=job.sampled, **options
        ).tokens

    return generate


def openvino_refilling(setup: Setup) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 2
    scheduler.max_num_seqs = BATCH
    loaded = openvino_genai.ContinuousBatchingPipeline(setup.model, scheduler, "CPU", _openvino_settings(setup))

    def generate(job: Job) -> Prompts:
        config = openvino_genai.GenerationConfig(max_new_tokens=job.count, stop_token_ids=set(job.end_tokens))
        inputs = [ov.Tensor(np.array([prompt], np.int64)) for prompt in job.prompts]
        return [each.m_generation_ids[0] for each in loaded.generate(inputs, [config] * len(inputs))]

    return generate


def _llama_context(loaded: object, sequences: int, positions: int, threads: int) -> object:
    import llama_cpp as llama

    options = llama.llama_context_default_params()
    options.n_seq_max = sequences
    options.n_ctx = sequences * positions
    options.n_threads = options.n_threads_batch = threads
    return llama.llama_init_from_model(loaded, options)


def llama_cpp(setup: Setup) -> Generate:
    """llama.cpp with its default float16 cache, which is in its favour."""
    import llama_cpp as llama
    import numpy as np
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    llama.llama_backend_init()
    loaded = llama.llama_model_load_from_file(setup.model.encode(), llama.llama_model_default_params())
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
    batch = llama.llama_batch_init(2048, 0, 1)
    contexts = {}
    lookup = LlamaPromptLookupDecoding(3, DRAFT_TOKENS)
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for stage in (
        llama.llama_sampler_init_temp(TEMPERATURE),
        llama.llama_sampler_init_top_p(TOP_P, 1),
        llama.llama_sampler_init_dist(0),
    ):
        llama.llama_sampler_chain_add(sampler, stage)

    def step(context: object, runs: Prompts, start: int, sampled: bool, wanted: int = 1) -> list[int]:
        row = 0
        rows = []
        for sequence, run in enumerate(runs):
            for offset, token in enumerate(run):
                batch.token[row] = token
                batch.pos[row] = start + offset
                batch.logits[row] = offset >= len(run) - wanted
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                row += 1
            rows += range(row - wanted, row)
        batch.n_tokens = row
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        if sampled:
            return [llama.llama_sampler_sample(sampler, context, at) for at in rows]
        return [int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, at), (size,)).argmax()) for at in rows]

    def speculate(context: object, tokens: list[int], longest: int) -> list[int]:
        while len(tokens) < longest:
            draft_tokens = lookup(np.array(tokens, np.intc)).tolist()
            picked = step(context, [[tokens[-1], *draft_tokens]], len(tokens) - 1, False, 1 + len(draft_tokens))
            right = next(
                (index for index, draft_token in enumerate(draft_tokens) if draft_token != picked[index]),
                len(draft_tokens),
            )
            tokens += picked[: right + 1]
            llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, len(tokens) - 1, -1)
        return tokens[:longest]

    def generate(job: Job) -> Prompts:
        length = len(job.prompts[0])
        longest = length + job.count
        shape = len(job.prompts), -(-longest // 256) * 256
        if shape not in contexts:
            contexts[shape] = _llama_context(loaded, *shape, setup.threads)
        context = contexts[shape]
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        steps = [step(context, job.prompts, 0, job.sampled)]
        if setup.speculates:
            return [speculate(context, job.prompts[0] + steps[0], longest)[length:]]
        while len(steps) < job.count:
            steps.append(step(context, [[token] for token in steps[-1]], length + len(steps) - 1, job.sampled))
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    return generate


def llama_cpp_placed(setup: Setup) -> Generate:
    """Decodes one sequence greedily. A job with a prompt begins it, and one with none goes on.

    Only a prompt's first tokens are computed. Their keys and values are repeated to its length.
    """
    import llama_cpp as llama
    import numpy as np

    llama.llama_backend_init()
    loaded = llama.llama_model_load_from_file(setup.model.encode(), llama.llama_model_default_params())
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
    context = _llama_context(loaded, 1, llama.llama_model_n_ctx_train(loaded), setup.threads)
    memory = llama.llama_get_memory(context)
    tokens = []

    def step(run: list[int]) -> int:
        array = (llama.llama_token * len(run))(*run)
        if llama.llama_decode(context, llama.llama_batch_get_one(array, len(run))):
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (size,))
        token = int(logits.argmax())  # a NaN would be the largest
        if not np.isfinite(logits[token]):
            raise RuntimeError("the logits are not finite")
        return token

    def place(prompt: list[int]) -> None:
        llama.llama_memory_clear(memory, False)
        step(list(range(COMPUTED_TOKENS)))
        saved = (ctypes.c_uint8 * llama.llama_state_seq_get_size(context, 0))()
        llama.llama_state_seq_get_data(context, saved, len(saved), 0)
        state = lengthened(bytes(saved), len(prompt) - 1)
        pointer = ctypes.cast(state, ctypes.POINTER(ctypes.c_uint8))
        if llama.llama_state_seq_set_data(context, pointer, len(state), 0) != len(state):
            raise RuntimeError("llama.cpp refused the lengthened sequence")
        tokens[:] = prompt

    def generate(job: Job) -> Prompts:
        if job.prompts:
            place(job.prompts[0])
        for _ in range(job.count):
            tokens.append(step(tokens[-1:]))
        assert llama.llama_memory_seq_pos_max(memory, 0) == len(tokens) - 2
        return [tokens[-job.count :]]

    return generate


def llama_cpp_scoring(setup: Setup) -> Callable[[Job], list[float]]:
    """Gives each prompt's summed log-probability."""
    import llama_cpp as llama
    import numpy as np

    threads = {"n_threads": setup.threads, "n_threads_batch": setup.threads}
    loaded = llama.Llama(setup.model, n_ctx=512, logits_all=True, **threads)

    def score(tokens: list[int]) -> float:
        loaded.reset()
        loaded.eval(tokens[:-1])
        logprobs = llama.Llama.logits_to_logprobs(loaded.scores[: len(tokens) - 1])
        return float(logprobs[np.arange(len(logprobs)), tokens[1:]].sum())

    return lambda job: list(map(score, job.prompts))


def peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def serve(engine: str, model: str, threads: str, precision: str, speculates: str) -> None:
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print
    generate = globals()[engine](Setup(model, int(threads), precision, speculates == "True"))
    for line in sys.stdin:
        job = Job(**json.loads(line))
        started = time.perf_counter()
        tokens = generate(job)
        response = {"seconds": time.perf_counter() - started, "tokens": tokens, "peak_bytes": peak_bytes()}
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
