"""`dejarun blame --step`: finds the part of a prompt that caused its decision."""
