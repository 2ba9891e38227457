"""Runs plans through nnsight, on an NDIF server. Modules that say so travel; the others stay on the client."""
