"""Every private name of torch and the frameworks that tensorkeep relies on. `tests/compat` checks each."""
