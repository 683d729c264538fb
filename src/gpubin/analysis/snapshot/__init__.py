"""What is kept of a build, to compare later ones with."""
