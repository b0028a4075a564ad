"""What SQLAlchemy does differently from run to run, above the driver."""
