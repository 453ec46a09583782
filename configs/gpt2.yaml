# OpenAI's GPT-2 124M
format: 1
family: gpt2
checkpoint: openai-community/gpt2
tokenizer: openai-community/gpt2
layers: 12
heads: 12
width: 768
vocab_size: 50257
context: 1024
