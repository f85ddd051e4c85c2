"""The command line. It parses and prints; each command imports the heavy libraries only when it runs."""
