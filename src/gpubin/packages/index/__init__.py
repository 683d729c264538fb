"""Python packages on an index: what an installer would choose, and reading wheels without installing them."""
