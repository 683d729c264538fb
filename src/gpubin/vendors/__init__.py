"""What each vendor's formats and load rules are. Vendors never import each other."""
