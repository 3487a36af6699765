"""What the processes share: the arena, admission control, messages and sockets. No torch and no HTTP."""
