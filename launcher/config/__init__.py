"""Each config dialect to the model's description."""
