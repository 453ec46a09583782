# EleutherAI's GPT-Neo 2.7B
format: 1
family: gpt-neo
checkpoint: EleutherAI/gpt-neo-2.7B
tokenizer: EleutherAI/gpt-neo-2.7B
layers: 32
heads: 20
width: 2560
vocab_size: 50257
context: 2048
attention: [global, local]
window: 256
