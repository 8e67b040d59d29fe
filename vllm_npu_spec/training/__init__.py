"""What trainers call: sleep, weight updates and their transports."""
