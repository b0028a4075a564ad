"""PostgreSQL, cut at each driver's own methods. The tape holds the values that the driver gave.

A connection that is answered from the tape is *hollow*: the driver's own object, with no libpq or socket under it.
"""
