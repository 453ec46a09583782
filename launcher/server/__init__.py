"""The HTTP server: it parses requests and writes answers, around the same batcher as `predict`."""
