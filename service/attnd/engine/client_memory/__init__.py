"""Memory that a client on this host shares with the engine, in place of a request's body."""
