"""PEFT adapters: which one is meant, on which base, and what it changes in that base."""
