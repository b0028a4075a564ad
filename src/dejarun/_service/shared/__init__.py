"""What the requests of a service share, and how each request keeps to its own tape even so."""
