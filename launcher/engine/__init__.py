"""Loading, batching and sampling. One decode loop serves every interface."""
