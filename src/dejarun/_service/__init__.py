"""One tape for each request of a service that stays up, and the replay of one such request by itself."""
