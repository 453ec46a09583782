"""Rounds a float32 GGUF file with llama.cpp's own code. The peers' Python runs it, with SOURCE TYPE OUTPUT."""

import sys

if __name__ == "__main__":
    import llama_cpp as llama

    source, kind, output = sys.argv[1:]
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    sys.exit(llama.llama_model_quantize(source.encode(), output.encode(), options))
