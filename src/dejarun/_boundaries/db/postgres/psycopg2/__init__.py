"""The psycopg2 driver."""
