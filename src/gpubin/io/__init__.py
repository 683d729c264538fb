"""Bytes: where they come from, checked views of them, limits, codecs and safe output."""
