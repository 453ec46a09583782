"""One file for each check, with a function `check`. doctor/table.py lists them."""
