"""A round in two halves, and the local step. The plain path is here; `fast/` speeds it up."""

# Raise it when the engine, a model or a partitioner comes to compute something else.
REVISION = 1
