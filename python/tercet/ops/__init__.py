"""Each public operator, with its registered op, fake, gradient and FLOP count."""
