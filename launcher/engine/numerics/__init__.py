"""Checks that the devices compute the right numbers, with a tiny model of each family."""
