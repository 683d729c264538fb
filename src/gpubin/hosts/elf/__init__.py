"""ELF files: reading their tables, and editing them."""
