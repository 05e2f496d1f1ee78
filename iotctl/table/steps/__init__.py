"""One declaration for each kind of recipe step. `registry.STEP_KINDS` lists them."""
