"""The layers that families are made of. Each file has one, with how it is loaded, divided among ranks and run."""
