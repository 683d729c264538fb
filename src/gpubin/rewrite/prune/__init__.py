"""Dropping the code for other GPUs."""
