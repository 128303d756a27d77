"""A background job's steps, and the cells with `into=` that run between them."""
