"""Inferences about which of its code a package uses. `--strict` makes none of them."""
