"""Search over one batch of windows. Imports only torch and the networks."""
