"""How a run is told, in the terminal and in the viewer alike: its story, its failure and what overlapped."""
