"""The build cache: what a compile depended on, and the entries on disk."""
