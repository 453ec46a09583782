"""From a checkpoint's lazy tensors to sharded weights in the kernels' layout."""
