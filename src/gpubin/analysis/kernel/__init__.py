"""One kernel at a time: its resources on each target, its disassembly, and how that changed."""
