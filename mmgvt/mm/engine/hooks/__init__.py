"""The hooks of a run. Each is an entry of the config's `default_hooks`."""
