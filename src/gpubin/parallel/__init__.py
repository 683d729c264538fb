"""Work on several cores: threads, and child processes that import nothing of the caller's."""
