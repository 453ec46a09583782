# EleutherAI's Pythia 12B
format: 1
family: gpt-neox
checkpoint: EleutherAI/pythia-12b
tokenizer: EleutherAI/pythia-12b
layers: 36
heads: 40
width: 5120
vocab_size: 50688
context: 2048
rotary_dims: 32
exact_dtype: float16
