# EleutherAI's Pythia 160M
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-160m
tokenizer: EleutherAI/pythia-160m
layers: 12
heads: 12
width: 768
vocab_size: 50304
context: 2048
rotary_dims: 16
exact_dtype: float16
