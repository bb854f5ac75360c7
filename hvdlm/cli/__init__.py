"""One small module per command, which parses the arguments, calls the library and prints the result."""
