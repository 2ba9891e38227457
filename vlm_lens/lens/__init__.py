"""Transports, which carry a patch's activation to the last block, and the words that it then reads as."""
