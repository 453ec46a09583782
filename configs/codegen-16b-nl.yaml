# Salesforce's CodeGen 16B, last trained on the Pile
format: 1
family: codegen
checkpoint: Salesforce/codegen-16B-nl
tokenizer: Salesforce/codegen-16B-nl
layers: 34
heads: 24
width: 6144
vocab_size: 51200
context: 2048
rotary_dims: 64
qkv_cores: 4
exact_dtype: float16
