"""One run: training it, its key, its model, saving it, and its baselines."""
