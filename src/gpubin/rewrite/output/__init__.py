"""Where a rewrite's result goes: to a copy, in place, or nowhere."""
