"""What makes the plain path fast: lanes, replay and stacking. None of it changes a result."""
