"""Adding machine code, compiled from what the driver would compile."""
