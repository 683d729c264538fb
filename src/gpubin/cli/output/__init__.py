"""What the commands print: the terminal, tables, rows for programs, and the answers that are laid out for people."""
