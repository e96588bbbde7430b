"""Reading and checking a user's own data. Nothing here writes to it."""
