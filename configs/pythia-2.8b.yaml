# EleutherAI's Pythia 2.8B
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-2.8b
tokenizer: EleutherAI/pythia-2.8b
layers: 32
heads: 32
width: 2560
vocab_size: 50304
context: 2048
rotary_dims: 20
exact_dtype: float16
