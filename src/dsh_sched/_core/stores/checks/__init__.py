"""The checks that a store must pass. They need no test framework."""
