"""What an earlier run learned about files that have not changed since."""
