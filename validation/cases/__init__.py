"""Every function marked `@case` in a module of this folder is run."""
