"""One transformer for GPT-2, GPT-Neo and GPT-J. JAX starts here."""
