"""All that is written to disk, and the names under which it is found again."""
