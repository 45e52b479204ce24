"""The shared cache and the build farm. A build that uses neither imports nothing here but `settings`."""
