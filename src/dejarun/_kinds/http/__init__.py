"""What is particular to HTTP steps."""
