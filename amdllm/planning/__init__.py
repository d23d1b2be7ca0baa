"""Everything that is decided and checked before a GPU is held."""
