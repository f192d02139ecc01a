"""Reading, checking and writing a cluster repo."""
