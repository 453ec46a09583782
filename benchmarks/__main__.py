"""Lists the benchmarks, or runs one: `python -m benchmarks [NAME [arguments]]`, from the clone's root."""

import sys
from importlib import import_module

# Each name, with the module whose `main` runs it and what it measures.
BENCHMARKS = {
    "compare": ("peers.compare", "Decode, batch and prefill speed, start and memory, beside other engines"),
    "mixed": ("peers.mixed", "The time for prompts of mixed lengths, beside other engines"),
    "clients": ("peers.clients", "The server's throughput and time to a first token, beside llama.cpp's"),
    "lambada": ("peers.lambada", "LAMBADA's perplexity and accuracy, beside lm-evaluation-harness"),
    "accuracy": ("peers.accuracy", "What each precision costs in perplexity, and the distance from transformers"),
    "bandwidth": ("peers.bandwidth", "How near the memory's bandwidth large models decode, beside llama.cpp"),
    "chart": ("peers.chart", "Draws docs/speed.svg from the tables that compare made"),
    "paging": ("standalone.paging", "What a step costs on a large server, and the memory that pages save"),
    "overheads": ("standalone.overheads", "The cost of sampling, of streaming and of the very first run"),
    "controls": ("standalone.controls", "What the sampling controls and a schema cost, and beams beside transformers'"),
    "scoring": ("standalone.scoring", "The speed and perplexity of launch score, beside transformers"),
    "commands": ("standalone.commands", "Each command's time and memory, and their growth at ten times the size"),
    "startup": ("standalone.startup", "The time of --help, doctor and device discovery"),
    "loading": ("standalone.loading", "What verifying checksums adds to loading"),
    "adapter": ("standalone.adapter", "What a LoRA adds to the time and memory of loading GPT-J-6B"),
    "full-size": ("standalone.full_size", "Loading, running and converting GPT-J-6B, GPT-Neo 2.7B and a GPT-NeoX"),
    "planner": ("standalone.planner", "The memory estimate's error, and the planner's speed"),
    "soak": ("standalone.soak", "The server's results and memory under ten minutes of mixed load"),
    "gpu": ("gpu.run", "An NVIDIA card's reports, numbers and speed, beside transformers"),
    "gpu-compiled": ("gpu.compiled", "The kernels, memory and compile time of the programs for an absent NVIDIA card"),
}


def listing() -> str:
    lines = [f"  {name:<13} {summary}" for name, (_, summary) in BENCHMARKS.items()]
    return "\n".join(["usage: python -m benchmarks NAME [arguments], or NAME --help", "", *lines])


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(listing())
        return
    if name not in BENCHMARKS:
        print(f"error: there is no benchmark {name!r}.\n{listing()}", file=sys.stderr)
        sys.exit(2)
    module, _ = BENCHMARKS[name]
    sys.argv = [f"python -m benchmarks {name}", *arguments]
    import_module(f"benchmarks.{module}").main()


if __name__ == "__main__":
    main()
