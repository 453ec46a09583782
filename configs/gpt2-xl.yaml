# OpenAI's GPT-2 1.5B
format: 1
family: gpt2
checkpoint: openai-community/gpt2-xl
tokenizer: openai-community/gpt2-xl
layers: 48
heads: 25
width: 1600
vocab_size: 50257
context: 1024
