# EleutherAI's Pythia 1.4B
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-1.4b
tokenizer: EleutherAI/pythia-1.4b
layers: 24
heads: 16
width: 2048
vocab_size: 50304
context: 2048
rotary_dims: 32
exact_dtype: float16
