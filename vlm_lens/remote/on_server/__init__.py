"""What a job does on the server."""
