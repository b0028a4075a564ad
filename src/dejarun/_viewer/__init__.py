"""The viewer's data and its server. The page in `static/` is built from `viewer/` at the repository's root."""
