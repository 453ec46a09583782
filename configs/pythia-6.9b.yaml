# EleutherAI's Pythia 6.9B
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-6.9b
tokenizer: EleutherAI/pythia-6.9b
layers: 32
heads: 32
width: 4096
vocab_size: 50432
context: 2048
rotary_dims: 32
exact_dtype: float16
