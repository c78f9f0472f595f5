"""Models, which hold parameters and no data."""
