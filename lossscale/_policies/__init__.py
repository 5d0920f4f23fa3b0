"""Sets the dtype policies of a built model, and stores them with it. `commit` is the entry point."""
