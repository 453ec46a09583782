"""State dicts whose matrices are stored as integers. Each is dequantised to float32 as it is read."""
