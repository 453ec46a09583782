# EleutherAI's GPT-J-6B
format: 1
family: gpt-j
checkpoint: EleutherAI/gpt-j-6b
float16_revision: float16
tokenizer: EleutherAI/gpt-j-6b
layers: 28
heads: 16
width: 4096
vocab_size: 50400
context: 2048
rotary_dims: 64
