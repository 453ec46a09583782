"""Each way of naming and cutting a model's tensors, to the canonical names of `ModelSpec.tensors`."""
