"""The networks that draft, one file for each method."""
