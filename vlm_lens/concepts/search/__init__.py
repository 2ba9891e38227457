"""Finding each concept's detectors, here or on a server, and counting their pixels on held-out photos."""
