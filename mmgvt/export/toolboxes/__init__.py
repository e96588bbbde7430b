"""The toolboxes' models in the form in which they are exported."""
