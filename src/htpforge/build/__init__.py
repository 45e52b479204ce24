"""Keys, the store, running stages, and the doit loader. Nothing here knows about models."""
