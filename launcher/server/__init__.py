"""The HTTP server: it parses requests and writes responses, around the same scheduler as `predict`."""
