"""What libraries hold, which image of theirs a GPU loads, and which GPUs a change loses."""
