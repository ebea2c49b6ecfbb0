"""Reading how a study stands."""
