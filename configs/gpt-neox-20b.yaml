# EleutherAI's GPT-NeoX-20B
format: 1
family: gpt-neox
checkpoint: EleutherAI/gpt-neox-20b
tokenizer: EleutherAI/gpt-neox-20b
layers: 44
heads: 64
width: 6144
vocab_size: 50432
context: 2048
rotary_dims: 24
activation: gelu_tanh
exact_dtype: float16
