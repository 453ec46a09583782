# Salesforce's CodeGen 6B, last trained on the Pile
format: 1
family: codegen
checkpoint: Salesforce/codegen-6B-nl
tokenizer: Salesforce/codegen-6B-nl
layers: 33
heads: 16
width: 4096
vocab_size: 51200
context: 2048
rotary_dims: 64
qkv_cores: 4
exact_dtype: float16
