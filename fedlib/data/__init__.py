"""Data sets, ways to split them, and the federations that result."""
