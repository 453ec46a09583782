# OpenAI's GPT-2 355M
format: 1
family: gpt2
checkpoint: openai-community/gpt2-medium
tokenizer: openai-community/gpt2-medium
layers: 24
heads: 16
width: 1024
vocab_size: 50257
context: 1024
