"""NVIDIA formats: fatbinaries, cubins and PTX."""
