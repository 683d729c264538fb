"""From inputs to code objects, which are decoded on all cores."""
