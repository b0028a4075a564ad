"""The psycopg 3 driver, and its pool."""
