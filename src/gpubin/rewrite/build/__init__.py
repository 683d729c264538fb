"""New bytes from a plan, from the inside out: containers, files and archives. No output is written here."""
