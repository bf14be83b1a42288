"""What all compiled code stands on: the platform, memory, threads and signals."""
