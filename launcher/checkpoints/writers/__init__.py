"""One module for each target of `launch convert`. Each gives `check(export)` and `write(export, path)`."""
