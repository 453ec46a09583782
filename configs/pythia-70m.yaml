# EleutherAI's Pythia 70M
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-70m
tokenizer: EleutherAI/pythia-70m
layers: 6
heads: 8
width: 512
vocab_size: 50304
context: 2048
rotary_dims: 16
exact_dtype: float16
