"""Target models, and the parts that draft heads are built from."""
