"""`dejarun resample`: asks a model each recorded prompt again."""
