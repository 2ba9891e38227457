"""What an SAE computes, in torch alone, so that a server needs no SAELens."""
