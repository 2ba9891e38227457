"""The half of the deletion test that runs beside the model."""
