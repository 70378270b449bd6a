"""Tables: their files, their cells and their preparation."""
