"""Ways to replace the functions of a library, as soon as it is imported."""
