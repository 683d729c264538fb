"""Resizing and stripping the sections of an ELF file, so that it still loads."""
