"""What the hook runs inside a launched process."""
