# OpenAI's GPT-2 774M
format: 1
family: gpt2
checkpoint: openai-community/gpt2-large
tokenizer: openai-community/gpt2-large
layers: 36
heads: 20
width: 1280
vocab_size: 50257
context: 1024
