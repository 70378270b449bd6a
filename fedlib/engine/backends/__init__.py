"""Back ends: each keeps some lanes at work, and hands back their results in order."""
