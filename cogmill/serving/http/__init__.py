"""What every protocol shares: who may call, bodies, the exchange of a request for its reply, errors and metrics."""
