"""The asyncpg driver."""
