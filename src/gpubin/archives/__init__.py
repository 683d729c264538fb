"""The members of archives. Nothing here knows about GPUs."""
