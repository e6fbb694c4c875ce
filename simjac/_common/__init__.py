"""What the engine and the domain modules share."""
