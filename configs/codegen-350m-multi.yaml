# Salesforce's CodeGen 350M, last trained on several programming languages
format: 1
family: codegen
checkpoint: Salesforce/codegen-350M-multi
tokenizer: Salesforce/codegen-350M-multi
layers: 20
heads: 16
width: 1024
vocab_size: 51200
context: 2048
rotary_dims: 32
qkv_cores: 4
exact_dtype: float16
