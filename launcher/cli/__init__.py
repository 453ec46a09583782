"""Parses and prints. One file for each command; heavy imports wait until a command needs them."""
