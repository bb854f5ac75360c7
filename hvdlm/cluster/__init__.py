"""Launchers, and the communicator between ranks."""
