"""Other libraries' signatures, on Tercet's operators."""
