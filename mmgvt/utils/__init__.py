"""Small helpers that know nothing of models: arguments, devices, files and installed packages."""
