"""One module for each container. Each gives `read_headers(path)`: its tensors by stored name, not yet read."""
