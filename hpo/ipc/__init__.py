"""How a supervisor and its workers talk to each other."""
