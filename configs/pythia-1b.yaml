# EleutherAI's Pythia 1B
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-1b
tokenizer: EleutherAI/pythia-1b
layers: 16
heads: 8
width: 2048
vocab_size: 50304
context: 2048
rotary_dims: 64
exact_dtype: float16
