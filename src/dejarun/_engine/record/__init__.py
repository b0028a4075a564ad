"""Makes calls live, and writes them to a tape."""
