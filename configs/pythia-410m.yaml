# EleutherAI's Pythia 410M
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-410m
tokenizer: EleutherAI/pythia-410m
layers: 24
heads: 16
width: 1024
vocab_size: 50304
context: 2048
rotary_dims: 16
exact_dtype: float16
