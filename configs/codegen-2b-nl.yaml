# Salesforce's CodeGen 2B, last trained on the Pile
format: 1
family: codegen
checkpoint: Salesforce/codegen-2B-nl
tokenizer: Salesforce/codegen-2B-nl
layers: 32
heads: 32
width: 2560
vocab_size: 51200
context: 2048
rotary_dims: 64
qkv_cores: 4
exact_dtype: float16
