# EleutherAI's GPT-Neo 125M
format: 1
family: gpt-neo
checkpoint: EleutherAI/gpt-neo-125m
tokenizer: EleutherAI/gpt-neo-125m
layers: 12
heads: 12
width: 768
vocab_size: 50257
context: 2048
attention: [global, local]
window: 256
exact_dtype: bfloat16  # the file is float32, but no weight needs the low 16 bits
