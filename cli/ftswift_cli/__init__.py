"""The `ftswift` command: one module for each subcommand. The only code that prints or exits."""
