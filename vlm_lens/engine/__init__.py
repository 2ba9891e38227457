"""All that runs beside the model, here or on a server: the contracts, the plan, and one batch's pass."""
