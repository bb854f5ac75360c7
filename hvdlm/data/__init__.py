"""The HDF5 corpus, and the order in which it is trained."""
