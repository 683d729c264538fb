"""Judging packages on an index, before they are installed."""
