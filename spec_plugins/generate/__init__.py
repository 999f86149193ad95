"""`model.generate` as a client of the engine. Only this layer knows of columns, padding and lockstep."""
