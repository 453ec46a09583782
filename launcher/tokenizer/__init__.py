"""Finds and loads a model's tokenizer, and turns text into tokens and back."""
