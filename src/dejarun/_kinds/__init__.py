"""What is particular to each kind of step. The engine asks here, and knows no kind itself."""
