# EleutherAI's GPT-Neo 1.3B
format: 1
family: gpt-neo
checkpoint: EleutherAI/gpt-neo-1.3B
tokenizer: EleutherAI/gpt-neo-1.3B
layers: 24
heads: 16
width: 2048
vocab_size: 50257
context: 2048
attention: [global, local]
window: 256
