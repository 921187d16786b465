"""What belongs to this process and its device: signals, forks, streams, random generators and the log."""
