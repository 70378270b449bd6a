"""One round loop and one local step, on whichever back end suits the work."""

# Raise it when the engine, a model or a partitioner comes to compute something else.
REVISION = 1
