"""One round loop and one local step, run on lanes."""

# Raise it when the engine, a model or a partitioner comes to compute something else.
REVISION = 1
