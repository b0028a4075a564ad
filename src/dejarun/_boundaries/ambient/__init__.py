"""What a program reads from its surroundings: clocks, chance, variables, the machine and the terminal."""
