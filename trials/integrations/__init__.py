"""Drivers for other frameworks' trainers. None of them imports its framework before it is used."""
