# Salesforce's CodeGen 2B, last trained on several programming languages
format: 1
family: codegen
checkpoint: Salesforce/codegen-2B-multi
tokenizer: Salesforce/codegen-2B-multi
layers: 32
heads: 32
width: 2560
vocab_size: 51200
context: 2048
rotary_dims: 64
qkv_cores: 4
exact_dtype: float16
