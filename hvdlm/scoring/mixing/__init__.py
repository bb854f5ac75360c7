"""Mixtures of networks, counts of corpora and counts of the document so far."""
