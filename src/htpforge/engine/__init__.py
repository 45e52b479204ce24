"""Keys, the store and running stages. Nothing here knows about models, doit or teams."""
