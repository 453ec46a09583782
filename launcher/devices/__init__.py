"""What the machine has, found without starting any runtime."""
