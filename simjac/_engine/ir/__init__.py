"""The plain data structures that pass between the stages."""
