"""Child processes: starting one, talking to it, stopping it with all that it started, and a pool of them."""
