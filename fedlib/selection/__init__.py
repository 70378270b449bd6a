"""Fingerprints of federations, and the choice of an algorithm from them."""
